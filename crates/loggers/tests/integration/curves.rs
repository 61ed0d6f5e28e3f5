use std::fs;

use fulmen_core::logger::{Logger, Status};
use fulmen_loggers::CurvesLogger;
use tempfile::tempdir;

use crate::harness::{awkward_values, log, open, read, resume, train};

const FILE: &str = "curves.svg";
const HISTORY: &str = ".curves.json";

/// The number of points in each curve's line. The axes and their ticks are thinner.
fn lines(svg: &str) -> Vec<usize> {
    let points =
        svg.split(r#"stroke-width="3" points=""#).skip(1).map(|rest| rest.split_once('"').unwrap().0);
    points.map(|points| points.split_whitespace().count()).collect()
}

/// How many elements hold exactly this text.
fn count_text(svg: &str, text: &str) -> usize {
    svg.matches(&format!(">\n{text}\n</text>")).count()
}

#[test]
fn a_resumed_run_draws_what_an_unbroken_one_does() {
    let (unbroken, resumed) = (tempdir().unwrap(), tempdir().unwrap());
    let mut logger = resume(CurvesLogger::new(), unbroken.path(), 0);
    train(&mut logger, 1..=10, 0.0);
    logger.close(Status::Completed).unwrap();

    let mut logger = resume(logger, resumed.path(), 0);
    train(&mut logger, 1..=5, 0.0);
    log(&mut logger, 7, &[("loss", 99.0), ("forgotten", 1.0)]);
    logger.flush().unwrap();
    let mut logger = resume(CurvesLogger::new(), resumed.path(), 5);
    train(&mut logger, 6..=10, 0.0);
    logger.close(Status::Completed).unwrap();

    assert_eq!(lines(&read(resumed.path(), FILE)), [10]);
    assert_eq!(read(resumed.path(), FILE), read(unbroken.path(), FILE));
}

#[test]
fn a_long_run_keeps_few_points_and_still_shows_a_spike() {
    let dir = tempdir().unwrap();
    let mut logger = open(CurvesLogger::new(), dir.path());
    (1..=100_000).for_each(|step| log(&mut logger, step, &[("loss", if step == 777 { 50.0 } else { 1.0 })]));
    logger.close(Status::Completed).unwrap();
    let svg = read(dir.path(), FILE);
    assert_eq!(lines(&svg), [100_000_usize.div_ceil(256)]);
    assert!(svg.contains("<polygon") && count_text(&svg, "50") == 1);
}

#[test]
fn stages_share_a_chart_and_a_line_breaks_at_nan() {
    let dir = tempdir().unwrap();
    let mut logger = open(CurvesLogger::new(), dir.path());
    for (step, loss) in (1..).zip([3.0, 2.0, f64::NAN, 1.0]) {
        log(&mut logger, step, &[("train_loss", loss), ("val_loss", 2.5)]);
    }
    logger.close(Status::Failed).unwrap();
    let svg = read(dir.path(), FILE);
    assert_eq!((count_text(&svg, "step"), lines(&svg)), (1, vec![2, 1, 4]));
    assert!(svg.contains("NaN or infinite") && svg.contains("val 2.5"));
}

#[test]
fn names_stay_text_and_extreme_values_stay_on_the_page() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join(HISTORY), "{").unwrap();
    let mut logger = open(CurvesLogger::new(), dir.path());
    log(&mut logger, 1, &awkward_values());
    log(&mut logger, 2, &[("wide", f64::MAX), ("steep", 5e-324), ("tiny", 5e-324), ("flat", -f64::MAX)]);
    log(&mut logger, 3, &[("wide", f64::MIN), ("steep", f64::MAX), ("tiny", 0.0), ("flat", -f64::MAX)]);
    logger.close(Status::Completed).unwrap();
    let svg = read(dir.path(), FILE);
    assert!(count_text(&svg, "&lt;&amp;&gt; ") == 1 && !svg.contains('\0'));
    assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
}

#[test]
fn the_picture_of_the_first_release_is_replaced() {
    let old = concat!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="480" height="310" viewBox="0 0 480 310">"#,
        "\n",
        r#"<title>Learning curves</title><rect width="100%" height="100%" fill="white"/>"#,
        "\n</svg>\n",
    );
    let dir = tempdir().unwrap();
    fs::write(dir.path().join(FILE), old).unwrap();
    open(CurvesLogger::new(), dir.path()).close(Status::Completed).unwrap();
    assert_eq!(count_text(&read(dir.path(), FILE), "No metrics were logged."), 1);
}

#[test]
fn a_kill_while_the_curves_are_saved_keeps_those_of_the_last_checkpoint() {
    let values = |step: u64| [("loss", 1.0 / step as f64), ("odd", [f64::NAN, 0.1][step as usize % 2])];
    let run = |logger: &mut CurvesLogger, steps| {
        for step in steps {
            log(logger, step, &values(step));
            logger.flush().unwrap();
        }
    };
    let (unbroken, dir) = (tempdir().unwrap(), tempdir().unwrap());
    let mut logger = resume(CurvesLogger::new(), unbroken.path(), 0);
    run(&mut logger, 1..=600);
    let checkpointed = read(unbroken.path(), HISTORY);
    run(&mut logger, 601..=601);
    let whole = read(unbroken.path(), HISTORY);
    assert!(whole.starts_with(&checkpointed), "the save did not append");
    run(&mut logger, 602..=604);
    logger.close(Status::Completed).unwrap();

    for cut in (checkpointed.len()..whole.len() - 1).step_by(23) {
        fs::write(dir.path().join(HISTORY), &whole[..cut]).unwrap();
        run(&mut resume(CurvesLogger::new(), dir.path(), 600), 601..=603);
        let mut logger = resume(CurvesLogger::new(), dir.path(), 603);
        run(&mut logger, 604..=604);
        logger.close(Status::Completed).unwrap();
        assert!(read(dir.path(), HISTORY) == read(unbroken.path(), HISTORY), "cut at byte {cut}");
    }
}

#[test]
fn the_curves_of_the_first_release_are_continued() {
    let saved = concat!(
        r#"{"loss":{"points":["#,
        r#"{"first_step":1,"last_step":1,"count":1,"finite":{"count":1,"mean":1.0,"min":1.0,"max":1.0}},"#,
        r#"{"first_step":2,"last_step":2,"count":1,"finite":{"count":1,"mean":2.0,"min":2.0,"max":2.0}}"#,
        r#"],"stride":0,"latest":2.0}}"#,
    );
    let (unbroken, dir) = (tempdir().unwrap(), tempdir().unwrap());
    let mut logger = resume(CurvesLogger::new(), unbroken.path(), 0);
    train(&mut logger, 1..=4, 0.0);
    logger.close(Status::Completed).unwrap();

    fs::write(dir.path().join(HISTORY), saved).unwrap();
    let mut logger = resume(logger, dir.path(), 2);
    for step in 3..=4 {
        train(&mut logger, step..=step, 0.0);
        logger.flush().unwrap();
    }
    resume(logger, dir.path(), 4).close(Status::Completed).unwrap();
    assert_eq!(lines(&read(dir.path(), FILE)), [4]);
    assert_eq!(read(dir.path(), FILE), read(unbroken.path(), FILE));
}
