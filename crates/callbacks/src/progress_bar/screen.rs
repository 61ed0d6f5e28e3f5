//! Where progress is shown: one live line on a terminal, and plain lines anywhere else.

use std::time::{Duration, Instant};

use indicatif::{ProgressDrawTarget, ProgressStyle};

use crate::text::print;

const BETWEEN_DRAWS: Duration = Duration::from_millis(100);
const BETWEEN_LINES: Duration = Duration::from_secs(30);

/// The bar is one line, drawn only from the loop. Redrawing it then erases nothing but the cursor's
/// own line, so whatever else is printed, a panic's text included, stays on the screen.
pub(super) struct Screen {
    is_terminal: bool,
    bar: Option<indicatif::ProgressBar>,
    next_update: Instant,
}

impl Screen {
    pub(super) fn new() -> Self {
        let is_terminal = !ProgressDrawTarget::stderr().is_hidden();
        let wait = if is_terminal { Duration::ZERO } else { BETWEEN_LINES };
        Self { is_terminal, bar: None, next_update: Instant::now() + wait }
    }

    /// Whether it is time to redraw. Most steps call only this, which costs one read of the clock.
    pub(super) fn is_due(&self) -> bool {
        Instant::now() >= self.next_update
    }

    /// Shows work that is under way.
    pub(super) fn update(&mut self, title: &str, done: u64, total: Option<u64>, details: &str) {
        if !self.is_terminal {
            return self.print_line(&format!("{title}: {details}"));
        }
        let template = if total.is_some() {
            "{prefix:.bold} {bar:12.cyan/dim} {wide_msg}"
        } else {
            "{prefix:.bold} {wide_msg}"
        };
        let style =
            ProgressStyle::with_template(template).expect("the template is valid").progress_chars("━╸─");
        let bar = self
            .bar
            .take()
            .unwrap_or_else(|| indicatif::ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr()));
        // Unlike the setters, these do not draw, so no frame mixes old and new parts.
        let bar = bar.with_style(style).with_prefix(title.to_owned()).with_message(details.to_owned());
        bar.update(|state| {
            state.set_len(total.unwrap_or(u64::MAX));
            state.set_pos(done);
        });
        self.bar = Some(bar);
        self.next_update = Instant::now() + BETWEEN_DRAWS;
    }

    /// Prints a line that stays, in place of the bar.
    pub(super) fn print_line(&mut self, line: &str) {
        self.clear();
        print(line);
        if !self.is_terminal {
            self.next_update = Instant::now() + BETWEEN_LINES;
        }
    }

    pub(super) fn clear(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}
