//! Starts an engine: it opens the devices, builds the model, and connects the devices.

use std::sync::Arc;

use super::device::LocalDevice;
use super::initial_model::{self, InitialModel, Origin};
use super::sharded_weights::ShardedWeights;
use super::{AnyTask, Engine, Parallelism};
use crate::checkpoint::Checkpoint;
use crate::comm::{Axis, Meeting, Mesh};
use crate::error::{Error, Result, guard, guard_hook};
use crate::model::Part;
use crate::options::Options;
use crate::seed::{self, Purpose};
use crate::weights::Fingerprints;
use crate::{Accelerator, Companions, Inventory, Seat};

pub(crate) struct EngineBuilder<'a> {
    pub(crate) options: Arc<Options>,
    pub(crate) accelerator: &'a dyn Accelerator,
    /// This process's devices.
    pub(crate) seats: Vec<Seat>,
    pub(crate) mesh: Mesh,
    pub(crate) parallelism: Parallelism,
    pub(crate) task: &'a dyn AnyTask,
}

impl EngineBuilder<'_> {
    /// Also returns the fingerprints of the model's constant tensors, as the task built them. A collective.
    pub(crate) fn build(
        self,
        origin: Origin,
        checkpoint: Option<&mut Checkpoint>,
    ) -> Result<(Engine, Fingerprints)> {
        let devices = self.open_devices()?;
        let Self { options, accelerator, seats, mesh, parallelism, task } = self;
        let Parallelism { mut executor, sync, axis, sharding, takes_buckets } = parallelism;
        let (is_fit, is_restored) = (matches!(origin, Origin::Training), checkpoint.is_some());
        let part = sharding.as_ref().map(|_| Part { rank: mesh.rank(), ranks: mesh.size() });
        let InitialModel { model, stages, constants, whole } =
            initial_model::build(task, origin, checkpoint, &options, executor.as_mut(), &devices, part)?;
        let mut model = initial_model::make_equal(model, &whole, is_restored, &mesh, &options)?;

        let sharded = sharding.zip(mesh.coordinator.clone()).map(|(sharding, coordinator)| {
            ShardedWeights::new(sharding, coordinator, model.layout(), &devices[0], &options)
        });
        let sharded = sharded.transpose()?;
        sharded.iter().for_each(|sharded| sharded.publish(&mut model));

        let peers = mesh.peers(seats, options.resolved_collective_timeout());
        // Evaluation passes tensors only to gather weights. An interconnect cannot outlive a rank.
        let wants_interconnect = (is_fit || sharded.is_some()) && !mesh.is_elastic();
        let connect = || if wants_interconnect { accelerator.interconnect(peers) } else { Ok(None) };
        let group = mesh.group(axis, devices.iter().map(|it| it.device.clone()).collect(), connect)?;
        // To read a bucket from a device that queues its work would end the step's program early.
        let reads_freely = group.has_interconnect() || devices[0].processor.is_synchronous();
        let meeting = (axis == Axis::Devices).then(|| Arc::new(Meeting::new(mesh.coordinator.clone())));
        let engine = Engine {
            options,
            mesh,
            group,
            devices,
            model,
            stages,
            phases: Vec::new(),
            phase: 0,
            repeat: 0,
            executor,
            sync,
            sharded,
            takes_buckets: takes_buckets && reads_freely,
            has_given_up_overlap: false,
            meeting,
            training_rng_use: Default::default(),
            evaluation_rng_use: Default::default(),
            timeline: Default::default(),
        };
        Ok((engine, constants))
    }

    /// Opens the devices, and builds the task's companions on those that run its steps.
    fn open_devices(&self) -> Result<Vec<LocalDevice>> {
        let among = self.seats[0].among;
        if let Inventory::Cores(cores) = self.accelerator.inventory()
            && among > cores
        {
            self.mesh.warn(format_args!(
                "{among} devices share {cores} cores, which works but is slower than {cores} devices"
            ));
        }
        let mut devices = Vec::new();
        for &seat in &self.seats {
            let processor = guard(|| self.accelerator.open(seat))
                .map_err(|cause| Error::unwrap_or(cause, Error::Device))?;
            devices.push(LocalDevice::new(
                processor,
                &self.options,
                self.parallelism.shards_weights(),
                &devices,
            )?);
        }
        let (task, with_steps) = (self.task, self.parallelism.executor.batch_devices());
        let seed = seed::derive(self.options.seed, Purpose::Companions, &[]);
        for (_, device) in devices.iter_mut().enumerate().filter(|(index, _)| with_steps.contains(index)) {
            let mut companions = Companions::new(self.options.precision.compute_dtype());
            let configure = || device.seeded(seed, || task.companions(&device.device, &mut companions));
            guard_hook(|| "configure_companions".to_owned(), configure)?;
            device.companions = companions;
        }
        Ok(devices)
    }
}
