//! Tasks and data whose results can be worked out by hand.

pub(crate) mod creep;
pub(crate) mod drawn;
pub(crate) mod file_system;
pub(crate) mod manual;
pub(crate) mod noisy;
pub(crate) mod process;
pub(crate) mod tower;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use burn::module::Param;
use fulmen::data::{Cursor, Items, Stream};
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat, StepReport, TrainerBuilder};

/// A batch is its items, which are their own indices unless a test says otherwise.
pub(crate) type Batch = Vec<usize>;

/// A trainer that prints nothing and writes nothing.
pub(crate) fn quiet() -> TrainerBuilder {
    silent().enable_logging(false).enable_checkpointing(false)
}

/// A trainer that prints nothing.
pub(crate) fn silent() -> TrainerBuilder {
    Trainer::builder().enable_progress_bar(false).enable_model_summary(false).num_sanity_val_steps(0)
}

pub(crate) fn numbers(count: usize) -> DataLoader<Batch> {
    Source::items((0..count).collect()).collate(|items, _| items)
}

/// Partitions of the given lengths, in which item `i` of partition `k` is `100 k + i`.
pub(crate) struct Shards(pub(crate) Vec<usize>);

impl Stream for Shards {
    type Item = usize;

    fn partitions(&self) -> usize {
        self.0.len()
    }

    fn open(&self, Cursor { partition, offset, .. }: Cursor) -> Result<Items<usize>> {
        Ok(Box::new((offset as usize..self.0[partition]).map(move |index| Ok(100 * partition + index))))
    }
}

pub(crate) fn shards(lengths: &[usize]) -> DataLoader<Batch> {
    Source::stream(Shards(lengths.to_vec())).collate(|items, _| items)
}

/// Two scalar weights that start at 0.
#[derive(Module, Debug)]
pub(crate) struct Pair {
    pub(crate) a: Param<Tensor<1>>,
    pub(crate) b: Param<Tensor<1>>,
}

impl Pair {
    /// A loss whose gradient is `slope` for `a`, and that does not involve `b`.
    pub(crate) fn slope(&self, slope: f32) -> Tensor<1> {
        self.a.val() * slope
    }

    pub(crate) fn values(&self) -> [f32; 2] {
        [self.a.val().into_scalar(), self.b.val().into_scalar()]
    }
}

type StepFn<M, T> = Arc<dyn Fn(&M, Batch, &mut Step) -> Result<T> + Send + Sync>;
type Configure<M> = Arc<dyn Fn(&Device) -> M + Send + Sync>;

/// A task made of closures, which remembers each training micro-batch.
#[derive(Clone)]
pub(crate) struct Script<M = Pair> {
    model: Configure<M>,
    optimization: Arc<dyn Fn(&Plan) -> Optimization + Send + Sync>,
    train: StepFn<M, Loss>,
    validate: StepFn<M, ()>,
    stages: Option<Arc<dyn Fn() -> Stages<M, Batch> + Send + Sync>>,
    seen: Arc<Mutex<Vec<(u64, Batch)>>>,
}

/// SGD at rate 1 on a [`Pair`], so that a weight ends as minus the sum of its gradients.
pub(crate) fn script(
    train: impl Fn(&Pair, Batch, &mut Step) -> Result<Loss> + Send + Sync + 'static,
) -> Script {
    Script::new(
        |device| Pair { a: Param::from_data([0.0], device), b: Param::from_data([0.0], device) },
        train,
    )
}

/// A gradient of 1 for `a` at every step.
pub(crate) fn steady() -> Script {
    script(|pair, _, _| Ok(pair.slope(1.0).into()))
}

/// The same, with each epoch's `val_loss` taken from `scores`.
pub(crate) fn scoring(scores: &[f64]) -> Script {
    let scores = scores.to_vec();
    steady().validated(move |_, _, step| {
        step.log("val_loss", scores[step.progress().epoch() as usize]);
        Ok(())
    })
}

/// A step an epoch, and a validation after it.
pub(crate) fn one_and_one() -> Data<Batch> {
    (numbers(1), numbers(1)).into()
}

impl<M> Script<M> {
    pub(crate) fn new(
        model: impl Fn(&Device) -> M + Send + Sync + 'static,
        train: impl Fn(&M, Batch, &mut Step) -> Result<Loss> + Send + Sync + 'static,
    ) -> Self {
        Self {
            model: Arc::new(model),
            optimization: Arc::new(|_| Optimization::sgd(1.0)),
            train: Arc::new(train),
            validate: Arc::new(|_, _, _| Ok(())),
            stages: None,
            seen: Arc::default(),
        }
    }

    pub(crate) fn with_model(self, model: impl Fn(&Device) -> M + Send + Sync + 'static) -> Self {
        Self { model: Arc::new(model), ..self }
    }

    pub(crate) fn optimized(self, optimization: impl Fn() -> Optimization + Send + Sync + 'static) -> Self {
        self.planned(move |_| optimization())
    }

    pub(crate) fn planned(
        self,
        optimization: impl Fn(&Plan) -> Optimization + Send + Sync + 'static,
    ) -> Self {
        Self { optimization: Arc::new(optimization), ..self }
    }

    pub(crate) fn validated(
        self,
        validate: impl Fn(&M, Batch, &mut Step) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { validate: Arc::new(validate), ..self }
    }

    pub(crate) fn staged(self, stages: impl Fn() -> Stages<M, Batch> + Send + Sync + 'static) -> Self {
        Self { stages: Some(Arc::new(stages)), ..self }
    }

    /// This process's training micro-batches so far, each with its step.
    pub(crate) fn seen(&self) -> Vec<(u64, Batch)> {
        self.seen.lock().unwrap().clone()
    }

    pub(crate) fn slices(&self) -> Vec<Batch> {
        self.seen().into_iter().map(|(_, slice)| slice).collect()
    }
}

impl<M: Module + 'static> Task for Script<M> {
    type Model = M;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<M> {
        Ok((self.model)(device))
    }

    fn configure_stages(&self, _: &M) -> Option<Stages<M, Batch>> {
        self.stages.as_ref().map(|stages| stages())
    }

    fn configure_optimizers(&self, _: &M, plan: &Plan) -> Result<Optimization> {
        Ok((self.optimization)(plan))
    }

    fn training_step(&self, model: &M, batch: Batch, step: &mut Step) -> Result<Loss> {
        self.seen.lock().unwrap().push((step.progress().global_step(), batch.clone()));
        (self.train)(model, batch, step)
    }

    fn validation_step(&self, model: &M, batch: Batch, step: &mut Step) -> Result<()> {
        (self.validate)(model, batch, step)
    }
}

impl<M: Module + 'static> Predict for Script<M> {
    type Output = usize;

    fn predict_step(&self, _: &M, batch: Batch, _: &mut Step) -> Result<Vec<usize>> {
        Ok(batch)
    }
}

type Watch<T> = Box<dyn FnMut(&mut Context, &StepReport) -> Result<T> + Send>;

/// Calls a closure at the end of each step, and keeps what it returns.
pub(crate) struct EachStep<T> {
    watch: Watch<T>,
    notes: Vec<T>,
}

pub(crate) fn each_step<T>(
    watch: impl FnMut(&mut Context, &StepReport) -> Result<T> + Send + 'static,
) -> EachStep<T> {
    EachStep { watch: Box::new(watch), notes: Vec::new() }
}

pub(crate) fn notes<T: Clone + Send + 'static>(trainer: &Trainer) -> Vec<T> {
    trainer.callback::<EachStep<T>>().expect("the trainer has the callback").notes.clone()
}

impl<T: Send + 'static> Callback for EachStep<T> {
    fn on_step_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        self.notes.push((self.watch)(ctx, report)?);
        Ok(())
    }
}

/// An accelerator of this name with so many devices, for planning alone.
pub(crate) struct OnPaper(pub(crate) &'static str, pub(crate) usize);

impl Accelerator for OnPaper {
    fn name(&self) -> &str {
        self.0
    }

    fn inventory(&self) -> Inventory {
        Inventory::Devices(self.1)
    }

    fn open(&self, _: Seat) -> Result<Box<dyn Processor>> {
        panic!("planning opened a device")
    }
}

pub(crate) fn summary(run_dir: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(run_dir.join("summary.json")).unwrap()).unwrap()
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/trainer/fixtures").join(name)
}

/// The number in an environment variable, for the tests that can run for longer.
pub(crate) fn number_in(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |number| number.parse().expect(variable))
}

#[track_caller]
pub(crate) fn assert_near(actual: impl Into<f64>, expected: f64) {
    let actual = actual.into();
    assert!((actual - expected).abs() <= 1e-5, "{actual} is not {expected}");
}

/// Asserts that `result` is an error whose message has all of `parts`, and returns it.
#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T, fulmen::Error>, parts: &[&str]) -> fulmen::Error {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "expected {parts:?} in: {error}");
    error
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: Result<T, fulmen::Error>, parts: &[&str]) {
    let error = assert_fails(result, parts);
    assert!(matches!(error, fulmen::Error::Config(_)), "not a configuration error: {error:?}");
}

/// The diagnostics that this thread emits during `work`.
pub(crate) fn diagnostics<T>(work: impl FnOnce() -> T) -> (T, String) {
    #[derive(Clone, Default)]
    struct Buffer(Arc<Mutex<Vec<u8>>>);

    impl Write for Buffer {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    // While there is a single subscriber, `tracing` lets whichever thread reaches a message first
    // decide for all whether anyone listens.
    let _second = tracing::Dispatch::new(tracing_subscriber::fmt().with_writer(std::io::sink).finish());
    let (buffer, copy) = {
        let buffer = Buffer::default();
        (buffer.clone(), buffer)
    };
    let output = tracing::subscriber::with_default(
        tracing_subscriber::fmt().with_writer(move || copy.clone()).finish(),
        work,
    );
    let text = String::from_utf8(buffer.0.lock().unwrap().clone()).unwrap();
    (output, text)
}
