//! A callback made of closures.

use anyhow::Result;
use burn::tensor::Tensor;
use fulmen_core::{
    Callback, Context, Error, Pass, Planner, Predictions, Progress, State, StepReport, Tensors,
};

macro_rules! lambda_callback {
    ($($hook:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        /// Runs closures at the hooks of a [`Callback`]. Each method sets the hook of its name, and a
        /// second closure for one hook replaces the first.
        ///
        /// What the closures capture is neither reset for a new `fit` nor saved, unless `setup`,
        /// `on_save_checkpoint` and `on_load_checkpoint` see to it.
        ///
        /// ```
        /// # use fulmen_callbacks::LambdaCallback;
        /// let gradient_norm = LambdaCallback::new().on_before_optimizer_step(|ctx, gradients| {
        ///     if ctx.is_log_step() && let Some(norm) = ctx.norm(gradients)? {
        ///         ctx.log("grad_norm", norm.into_scalar());
        ///     }
        ///     Ok(())
        /// });
        /// ```
        #[derive(Default)]
        #[must_use]
        pub struct LambdaCallback {
            $($hook: Option<Box<dyn FnMut($($type),*) -> Result<$output> + Send>>,)*
        }

        impl LambdaCallback {
            /// A callback with no closure yet.
            pub fn new() -> Self {
                Self::default()
            }

            $(
                #[doc = concat!("Runs `hook` as [`Callback::", stringify!($hook), "`].")]
                pub fn $hook(
                    mut self,
                    hook: impl FnMut($($type),*) -> Result<$output> + Send + 'static,
                ) -> Self {
                    self.$hook = Some(Box::new(hook));
                    self
                }
            )*
        }

        impl Callback for LambdaCallback {$(
            fn $hook(&mut self, $($argument: $type),*) -> Result<$output> {
                self.$hook.as_mut().map_or_else(|| Ok(Default::default()), |hook| hook($($argument),*))
            }
        )*}
    };
}

lambda_callback! {
    on_plan(planner: &mut Planner) -> ();
    setup(ctx: &mut Context) -> ();
    on_load_checkpoint(ctx: &mut Context, state: &State) -> ();
    on_fit_start(ctx: &mut Context) -> ();
    on_train_epoch_start(ctx: &mut Context) -> ();
    on_train_batch_start(ctx: &mut Context) -> ();
    on_before_backward(ctx: &mut Context, losses: &[Tensor<1>]) -> ();
    on_after_backward(ctx: &mut Context) -> ();
    on_before_optimizer_step(ctx: &mut Context, gradients: &mut Tensors) -> ();
    on_after_optimizer_step(ctx: &mut Context) -> ();
    on_train_batch_end(ctx: &mut Context, report: &StepReport) -> ();
    on_train_epoch_end(ctx: &mut Context) -> ();
    on_step_end(ctx: &mut Context, report: &StepReport) -> ();
    on_save_checkpoint(ctx: &mut Context) -> Option<State>;
    on_checkpoint_complete(ctx: &mut Context, name: &str, progress: &Progress) -> ();
    on_fit_end(ctx: &mut Context) -> ();
    on_evaluation_start(ctx: &mut Context, pass: &Pass) -> ();
    on_evaluation_batch_start(ctx: &mut Context, pass: &Pass) -> ();
    on_predictions(ctx: &mut Context, pass: &Pass, rows: &Predictions) -> ();
    on_evaluation_batch_end(ctx: &mut Context, pass: &Pass) -> ();
    on_evaluation_end(ctx: &mut Context, pass: &Pass) -> ();
    on_exception(ctx: &mut Context, error: &Error) -> ();
    teardown(ctx: &mut Context) -> ();
}
