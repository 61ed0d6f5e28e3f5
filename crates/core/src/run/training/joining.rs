//! A process joins between two steps. It starts as a resumed run does, from a checkpoint that rank 0 sends it.

use super::Training;
use crate::Activity;
use crate::checkpoint::{Checkpoint, LAST};
use crate::error::Result;
use crate::state::TensorSink;

impl Training<'_> {
    /// The other side is `Run::start`. A collective.
    pub(super) fn admit(&mut self) -> Result<()> {
        // Before the admission, since a hook's collectives are among the ranks that call it.
        self.share_bookmarks()?;
        let mut sink = TensorSink::default();
        self.run.ctx.is_admitting = true;
        let state = self.capture(Default::default(), &mut sink);
        self.run.ctx.is_admitting = false;
        let snapshot =
            self.snapshots([LAST.to_owned()].into(), &Default::default(), Some(state?), true)?.pop();

        let mesh = self.run.mesh();
        mesh.admit()?;
        mesh.hand_over(self.run.ctx.folder.clone())?;
        Checkpoint::hand_over(snapshot.filter(|_| mesh.is_first()).map(|it| (it, sink)), mesh)?;
        // These decide on collectives, and a joiner starts with both off.
        (self.flags.feed_is_open, self.flags.is_saved) = (false, false);
        self.run.ctx.lap(Activity::Checkpoint);
        Ok(())
    }
}
