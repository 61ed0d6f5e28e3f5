//! Sums and copies around a ring of Gloo connections. A rank has two, however many ranks there are.
//!
//! Gloo's own collectives start each part of a sum at another rank, which gives other bits, and connect every rank
//! to every other.
#![allow(unsafe_code)]

mod gloo;
mod schedule;

use std::{collections::VecDeque, ptr, sync::Arc};

pub(crate) use self::gloo::{Broken, Pairs, Side};
use self::schedule::{Action, Step, WINDOW};

/// Small chunks fill the ring sooner, and large ones cost fewer messages.
const CHUNK_BYTES: (usize, usize) = (64 << 10, 2 << 20);

/// Buffers for chunks that pass through: those that are awaited, and as many that are being sent.
const SPARE_BUFFERS: usize = 2 * WINDOW;

pub(crate) struct Ring {
    pairs: Arc<Pairs>,
    rank: usize,
    ranks: usize,
    spare: Vec<f32>,
}

impl Ring {
    /// `previous` and `next` are the addresses of the neighbours' pairs that face this rank.
    pub(crate) fn connect(
        pairs: Arc<Pairs>,
        (rank, ranks): (usize, usize),
        [previous, next]: [&[u8]; 2],
    ) -> Result<Self, Broken> {
        // Connecting waits for the neighbour, so neighbours must not start on the same side.
        let mut order = [(Side::Next, next), (Side::Previous, previous)];
        order.rotate_left(rank % 2);
        order.into_iter().try_for_each(|(side, address)| pairs.connect(side, address))?;
        Ok(Self { pairs, rank, ranks, spare: Vec::new() })
    }

    /// Gives each buffer's owner its sum over the ranks. With no owner, all ranks get it.
    pub(crate) fn sum(&mut self, buffers: Vec<(Option<usize>, &mut [f32])>) -> Result<(), Broken> {
        let as_bytes = |(owner, values)| (owner, bytemuck::cast_slice_mut(values));
        let (owners, chunks) = self.chunks(buffers.into_iter().map(as_bytes).collect());
        let largest = chunks.iter().map(|chunk| chunk.len() / size_of::<f32>()).max().unwrap_or(0);
        self.spare.resize(self.spare.len().max(SPARE_BUFFERS * largest), 0.0);
        self.run(&schedule::sum(&owners, self.rank, self.ranks), &chunks)
    }

    /// Gives all ranks each buffer as its root has it.
    pub(crate) fn share(&mut self, buffers: Vec<(usize, &mut [u8])>) -> Result<(), Broken> {
        let (roots, chunks) = self.chunks(buffers);
        self.run(&schedule::share(&roots, self.rank, self.ranks), &chunks)
    }

    fn chunks<T: Copy>(&self, buffers: Vec<(T, &mut [u8])>) -> (Vec<T>, Vec<*mut [u8]>) {
        let total: usize = buffers.iter().map(|(_, bytes)| bytes.len()).sum();
        let size = (total / self.ranks).clamp(CHUNK_BYTES.0, CHUNK_BYTES.1).next_multiple_of(64);
        let cut = buffers.into_iter().map(|(tag, bytes)| (tag, bytes.chunks_mut(size)));
        cut.flat_map(|(tag, chunks)| chunks.map(move |chunk| (tag, ptr::from_mut(chunk)))).unzip()
    }

    fn run(&mut self, steps: &[Step], chunks: &[*mut [u8]]) -> Result<(), Broken> {
        let mut transfer = Transfer {
            pairs: &self.pairs,
            chunks,
            spare: self.spare.as_mut_ptr().cast(),
            bytes_per_spare: size_of_val(&*self.spare) / SPARE_BUFFERS,
            needed_until: [0; SPARE_BUFFERS],
            spares_taken: 0,
            sends_started: 0,
            sends_complete: 0,
        };
        // SAFETY: the chunks are parts of buffers that the caller has lent for this call, and only this thread
        // posts and waits. After a success no message is pending, and after a failure all are released.
        unsafe { transfer.run(steps).inspect_err(|_| self.pairs.release_buffers()) }
    }
}

/// One collective in progress.
struct Transfer<'a> {
    pairs: &'a Pairs,
    chunks: &'a [*mut [u8]],
    spare: *mut u8,
    bytes_per_spare: usize,
    /// For each spare buffer, how many sends must be complete before it is free.
    needed_until: [usize; SPARE_BUFFERS],
    spares_taken: usize,
    sends_started: usize,
    sends_complete: usize,
}

impl Transfer<'_> {
    /// A result's receive is posted over values that this rank has yet to add. That is no race, since the result
    /// cannot arrive before they have been added.
    unsafe fn run(&mut self, steps: &[Step]) -> Result<(), Broken> {
        let mut to_post = steps.iter().filter(|step| step.action != Action::Start);
        let mut awaited = VecDeque::new();
        // SAFETY: a buffer is read or written here only after its receive and before its send. Those of a sum hold
        // whole, aligned floats.
        unsafe {
            for step in steps {
                for ahead in to_post.by_ref().take(WINDOW - awaited.len()) {
                    awaited.push_back(self.post_receive(ahead)?);
                }
                let own = self.chunks[step.chunk];
                let (mut outgoing, mut spare) = (own, None);
                if step.action != Action::Start {
                    self.pairs.wait(Side::Previous)?;
                    (outgoing, spare) = awaited.pop_front().expect("its receive was posted");
                }
                match step.action {
                    Action::Add => add(&mut *outgoing, &*own),
                    Action::AddInPlace => {
                        add(&mut *own, &*outgoing);
                        (outgoing, spare) = (own, None);
                    }
                    Action::Start | Action::Forward | Action::Keep => {}
                }
                if step.sends {
                    self.pairs.post(Side::Next, outgoing)?;
                    self.sends_started += 1;
                    spare.into_iter().for_each(|index| self.needed_until[index] = self.sends_started);
                }
            }
            self.complete_sends(self.sends_started)
        }
    }

    /// Returns where the chunk will arrive, and which spare buffer that is.
    unsafe fn post_receive(&mut self, step: &Step) -> Result<(*mut [u8], Option<usize>), Broken> {
        let (mut target, mut spare) = (self.chunks[step.chunk], None);
        // SAFETY: a spare buffer has room for any chunk, and its last message is complete.
        unsafe {
            if step.action != Action::Keep {
                let index = *spare.insert(self.spares_taken % SPARE_BUFFERS);
                self.spares_taken += 1;
                self.complete_sends(self.needed_until[index])?;
                target =
                    ptr::slice_from_raw_parts_mut(self.spare.add(index * self.bytes_per_spare), target.len());
            }
            self.pairs.post(Side::Previous, target)?;
        }
        Ok((target, spare))
    }

    unsafe fn complete_sends(&mut self, count: usize) -> Result<(), Broken> {
        while self.sends_complete < count {
            // SAFETY: at least `count` have been started.
            unsafe { self.pairs.wait(Side::Next) }?;
            self.sends_complete += 1;
        }
        Ok(())
    }
}

fn add(sum: &mut [u8], term: &[u8]) {
    let (sum, term): (&mut [f32], &[f32]) = (bytemuck::cast_slice_mut(sum), bytemuck::cast_slice(term));
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
}
