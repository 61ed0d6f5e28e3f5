//! A device's [`UpdateKernels`] as a burn optimizer. The state has the names of burn's own, so that checkpoints move
//! between devices.

use std::marker::PhantomData;
use std::sync::Arc;

use burn::optim::{
    AdamState, AdaptiveMomentumState, DynOptimizer, DynState, Optimizer, RecordState, StateSink, StateSource,
};
use burn::tensor::{Device, Tensor};
use fulmen_autodiff::internal::{Erased, erase, flat, typed};

use crate::model::with_rank;
use crate::update_kernels::{AdamSettings, FusedRule, SgdSettings, Update, UpdateKernels, Updated};

/// A parameter's optimizer state, without its rank.
#[derive(Default)]
pub(super) struct Moments {
    /// The updates so far. Only Adam keeps count.
    pub(super) time: usize,
    pub(super) tensors: Vec<Erased>,
}

impl FusedRule {
    /// The optimizer that makes one parameter's update with the `kernels`.
    pub fn on(self, kernels: Arc<dyn UpdateKernels>) -> Arc<dyn DynOptimizer> {
        match self {
            Self::Adam(_) => Arc::new(Fused::<AdamSettings> { rule: self, kernels, state: PhantomData }),
            Self::Sgd(_) => Arc::new(Fused::<SgdSettings> { rule: self, kernels, state: PhantomData }),
        }
    }

    pub(super) fn open(self, state: DynState) -> Moments {
        with_rank!(state.rank(), D => match self {
            Self::Adam(_) => AdamSettings::open::<D>(state.downcast()),
            Self::Sgd(_) => SgdSettings::open::<D>(state.downcast()),
        })
    }

    pub(super) fn close(self, moments: Moments, rank: usize) -> DynState {
        with_rank!(rank, D => match self {
            Self::Adam(_) => DynState::create(AdamSettings::close::<D>(moments), D),
            Self::Sgd(_) => DynState::create(SgdSettings::close::<D>(moments), D),
        })
    }
}

/// How a rule's moments are stored.
trait HasState: Clone + Send + Sync + 'static {
    type State<const D: usize>: RecordState + Clone + Send + Sync + 'static;

    fn open<const D: usize>(state: Self::State<D>) -> Moments;
    fn close<const D: usize>(moments: Moments) -> Self::State<D>;
}

impl HasState for AdamSettings {
    type State<const D: usize> = AdamState<D>;

    fn open<const D: usize>(AdamState { momentum }: AdamState<D>) -> Moments {
        Moments { time: momentum.time, tensors: [momentum.moment_1, momentum.moment_2].map(erase).into() }
    }

    fn close<const D: usize>(Moments { time, tensors }: Moments) -> AdamState<D> {
        let [first, second] = <[_; 2]>::try_from(tensors).expect("Adam has two moments").map(typed);
        AdamState::new(AdaptiveMomentumState::new(time, first, second))
    }
}

/// What burn's SGD calls the velocity, which its state keeps private.
const VELOCITY: &str = "momentum.velocity";

#[derive(Clone)]
struct Velocity<const D: usize>(Option<Tensor<D>>);

impl<const D: usize> RecordState for Velocity<D> {
    fn state_flatten(&self, prefix: &str, sink: &mut StateSink) {
        self.0.iter().for_each(|velocity| sink.push_tensor(prefix, VELOCITY, velocity.to_data()));
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        Some(Self(source.take_tensor(prefix, VELOCITY).map(|data| Tensor::from_data(data, device))))
    }
}

impl HasState for SgdSettings {
    type State<const D: usize> = Velocity<D>;

    fn open<const D: usize>(state: Velocity<D>) -> Moments {
        Moments { time: 0, tensors: state.0.into_iter().map(erase).collect() }
    }

    fn close<const D: usize>(mut moments: Moments) -> Velocity<D> {
        Velocity(moments.tensors.pop().map(typed))
    }
}

#[derive(Clone)]
struct Fused<S> {
    rule: FusedRule,
    kernels: Arc<dyn UpdateKernels>,
    state: PhantomData<S>,
}

impl<S: HasState> Optimizer for Fused<S> {
    type State<const D: usize> = S::State<D>;

    fn step<const D: usize>(
        &self,
        lr: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<S::State<D>>,
    ) -> (Tensor<D>, Option<S::State<D>>) {
        let Moments { time, tensors } = state.map(S::open).unwrap_or_default();
        let values = Updated { weight: erase(weight), working_copy: None, moments: tensors };
        let update =
            Update { group: 0, rule: self.rule, lr, time: time + 1, values, gradient: flat(erase(gradient)) };
        let Updated { weight, moments, .. } = self.kernels.update(vec![update], 1.0, None).remove(0);
        (typed(weight), Some(S::close(Moments { time: time + 1, tensors: moments })))
    }

    fn to_device<const D: usize>(state: S::State<D>, device: &Device) -> S::State<D> {
        let Moments { time, tensors } = S::open(state);
        S::close(Moments { time, tensors: tensors.into_iter().map(|it| it.to_device(device)).collect() })
    }
}
