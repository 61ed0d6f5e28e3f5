//! Line charts as SVG, for Fulmen's loggers and callbacks.
//!
//! Only Fulmen's own crates use this one, so its items are hidden and may change in any release.

#![allow(missing_docs, reason = "no item is public API")]

mod axis;
mod chart;

#[doc(hidden)]
pub use axis::{Axis, format_number};
#[doc(hidden)]
pub use chart::{Chart, Curve, Point, has_title, to_svg};
