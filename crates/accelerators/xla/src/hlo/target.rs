//! What the text depends on besides the graph.

/// The kind of device that a module is written for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Target {
    /// Any plugin.
    #[default]
    Portable,
    /// XLA's CUDA plugin.
    Nvidia {
        allows_tf32: bool,
        /// The largest head for which cuDNN has flash attention, or 0.
        largest_cudnn_head: usize,
    },
}
