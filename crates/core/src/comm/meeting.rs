//! Collectives within a step: first among the threads of a process's devices, and then among the ranks.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use burn::tensor::{DType, Shape, Tensor, TensorData};
use fulmen_autodiff::internal::{Erased, Exchange, flat, reshape};
use serde::{Deserialize, Serialize};

use super::Coordinator;
use crate::codec;
use crate::error::{Error, guard};

/// Counted in ticks, so that a suspended job is not taken for one whose devices take turns.
const TICK: Duration = Duration::from_millis(50);
const TICKS_TO_START: u32 = 200;

/// A collective is made once every device has come to one, or has finished its pass.
pub(crate) struct Meeting {
    coordinator: Option<Arc<Coordinator>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    seats: Vec<Seat>,
    /// Since the round began.
    gathers: usize,
}

enum Seat {
    NotStarted,
    Running,
    Waiting(Call),
    Answered(Result<Answer, Failure>),
    Finished,
}

enum Call {
    Gather(Rows, Tensor<1>),
    Sum(usize, Tensor<1>),
}

/// A flat result. Of a gather, it also has the gather's number and the device's first row.
type Answer = (Tensor<1>, usize, usize);

/// Whether it is another rank's, and its message.
type Failure = (bool, String);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Rows {
    shape: Vec<usize>,
    dtype: DType,
    is_tracked: bool,
}

/// Marks a device's pass as finished when it is dropped.
pub(crate) struct Attendance<'a>(&'a Meeting, usize);

impl Drop for Attendance<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.seats[self.1] = Seat::Finished;
        if state.seats.len() > 1 {
            self.0.changed.notify_all();
        }
    }
}

impl Meeting {
    pub(crate) fn new(coordinator: Option<Arc<Coordinator>>) -> Self {
        Self { coordinator, state: Mutex::default(), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn begin_round(&self) {
        self.lock().gathers = 0;
    }

    pub(crate) fn has_gathered(&self) -> bool {
        self.lock().gathers > 0
    }

    pub(crate) fn has_gathered_with_other_ranks(&self) -> bool {
        self.coordinator.is_some() && self.has_gathered()
    }

    /// Starts a pass on so many devices, each of which must [`attend`](Self::attend).
    pub(crate) fn begin_pass(&self, devices: usize) {
        let seats = &mut self.lock().seats;
        seats.clear();
        seats.resize_with(devices, || Seat::NotStarted);
    }

    pub(crate) fn end_pass(&self) {
        self.coordinator.iter().for_each(|coordinator| coordinator.end_pass());
    }

    pub(crate) fn attend(&self, seat: usize) -> Attendance<'_> {
        self.lock().seats[seat] = Seat::Running;
        Attendance(self, seat)
    }

    pub(crate) fn exchange(
        self: &Arc<Self>,
        seat: usize,
        rows: Erased,
        is_tracked: bool,
    ) -> Result<Exchange> {
        let (mut shape, dtype) = (rows.shape().to_vec(), rows.dtype());
        let (own, row) = (shape[0], shape[1..].iter().product::<usize>());
        ensure!(
            own * row > 0,
            "a tensor of shape {shape:?} has nothing to gather; give it at least one element"
        );
        let description = Rows { shape: shape.clone(), dtype, is_tracked };
        let (all, index, first) = self.call(seat, Call::Gather(description, flat(rows)))?;
        shape[0] = all.dims()[0] / row;
        let (meeting, shape) = (self.clone(), Shape::from(shape));
        let all = reshape(all, shape.clone());
        let sum = move |gradient| {
            let (sum, ..) = meeting.call(seat, Call::Sum(index, flat(gradient)))?;
            Ok(reshape(sum.cast(dtype), shape.clone()))
        };
        Ok(Exchange { all, own: first..first + own, sum: Arc::new(sum) })
    }

    fn call(&self, seat: usize, call: Call) -> Result<Answer> {
        let (Call::Gather(_, tensor) | Call::Sum(_, tensor)) = &call;
        let (device, mut state, mut ticks) = (tensor.device(), self.lock(), 0);
        state.seats[seat] = Seat::Waiting(call);
        loop {
            match std::mem::replace(&mut state.seats[seat], Seat::Running) {
                Seat::Answered(Ok((tensor, index, first))) => {
                    return Ok((tensor.to_device(&device), index, first));
                }
                Seat::Answered(Err((true, cause))) => return Err(Error::Distributed(anyhow!(cause)).into()),
                Seat::Answered(Err((false, cause))) => return Err(anyhow!(cause)),
                waiting => state.seats[seat] = waiting,
            }
            if state.seats.iter().all(|seat| matches!(seat, Seat::Waiting(_) | Seat::Finished)) {
                self.answer(&mut state);
                self.changed.notify_all();
                continue;
            }
            ticks += u32::from(state.seats.iter().any(|seat| matches!(seat, Seat::NotStarted)));
            ensure!(
                ticks < TICKS_TO_START,
                "the step gathers across devices that this strategy runs one after another; choose `dp` or `ddp`"
            );
            state = self.changed.wait_timeout(state, TICK).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// A backward pass meets the gathers in reverse, so the sum with the highest number is first.
    fn answer(&self, state: &mut State) {
        let number = |seat: &Seat| match seat {
            Seat::Waiting(Call::Gather(..)) => Some(usize::MAX),
            Seat::Waiting(Call::Sum(index, _)) => Some(*index),
            _ => None,
        };
        let next = state.seats.iter().filter_map(number).max();
        let mut due: Vec<_> = state.seats.iter_mut().filter(|seat| number(seat) == next).collect();
        let (mut descriptions, mut tensors) = (Vec::new(), Vec::<Tensor<1>>::new());
        for seat in &due {
            let Seat::Waiting(call @ (Call::Gather(_, tensor) | Call::Sum(_, tensor))) = seat else {
                continue;
            };
            descriptions.extend(if let Call::Gather(rows, _) = call { Some(rows.clone()) } else { None });
            tensors.push(tensor.clone());
        }
        let outcome = guard(|| {
            let device = tensors[0].device();
            let tensors = tensors.into_iter().map(|tensor| tensor.to_device(&device)).collect();
            match next.filter(|_| descriptions.is_empty()) {
                Some(index) => Ok((self.sum(index, tensors)?, 0)),
                None => self.gather(&descriptions, tensors),
            }
        });
        let outcome = outcome.map_err(|cause| (cause.is::<Error>(), format!("{cause:#}")));
        for (place, seat) in due.iter_mut().enumerate() {
            let earlier: usize = descriptions.iter().take(place).map(|rows| rows.shape[0]).sum();
            **seat =
                Seat::Answered(outcome.clone().map(|(all, first)| (all, state.gathers, first + earlier)));
        }
        state.gathers += usize::from(!descriptions.is_empty());
    }

    /// All rows, and the number of those from earlier ranks.
    fn gather(&self, descriptions: &[Rows], tensors: Vec<Tensor<1>>) -> Result<(Tensor<1>, usize)> {
        let (own, tensor) = (&descriptions[0], || Tensor::cat(tensors, 0));
        descriptions.iter().try_for_each(|other| own.require_alike(other))?;
        let tensor = tensor();
        let Some(coordinator) = &self.coordinator else { return Ok((tensor, 0)) };

        let (device, mut payload) = (tensor.device(), codec::to_bytes(own)?);
        payload.extend_from_slice(tensor.try_into_data()?.as_bytes());
        let (mut bytes, mut before_own) = (Vec::new(), 0);
        for (rank, payload) in
            coordinator.gather_in_step(payload)?.iter().enumerate().filter(|(_, it)| !it.is_empty())
        {
            let mut values = &payload[..];
            own.require_alike(&ciborium::from_reader(&mut values)?)?;
            if rank == coordinator.rank() {
                before_own = bytes.len();
            }
            bytes.extend_from_slice(values);
        }
        let (length, row) = (bytes.len() / own.dtype.size(), own.shape[1..].iter().product::<usize>());
        let all =
            Tensor::from_data(TensorData::from_bytes_vec(bytes, [length], own.dtype), (&device, own.dtype));
        Ok((all, before_own / own.dtype.size() / row))
    }

    fn sum(&self, index: usize, terms: Vec<Tensor<1>>) -> Result<Tensor<1>> {
        let sum =
            terms.into_iter().map(crate::precision::widen).reduce(Tensor::add).expect("a device has asked");
        let Some(coordinator) = &self.coordinator else { return Ok(sum) };
        Ok(coordinator.sum_in_step(index, sum.cast(DType::F32))?)
    }
}

impl Rows {
    fn require_alike(&self, other: &Self) -> Result<()> {
        let describe = |Self { shape, dtype, is_tracked }: &Self| {
            format!(
                "{shape:?} in {} {} a gradient",
                dtype.name(),
                if *is_tracked { "with" } else { "without" }
            )
        };
        ensure!(
            (&self.shape[1..], self.dtype, self.is_tracked)
                == (&other.shape[1..], other.dtype, other.is_tracked),
            "one device gathers {}, and another {}; they may differ only in their first axis",
            describe(self),
            describe(other)
        );
        Ok(())
    }
}
