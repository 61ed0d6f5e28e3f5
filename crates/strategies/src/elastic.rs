//! A job that goes on when a rank is lost, as the trainer sees it.

use anyhow::{Context, Result};
use fulmen_collectives::{Error, Group};
use fulmen_core::Place;
use fulmen_core::internal::{Elastic, Roster};

use crate::link::Link;
use crate::membership::{despite_losses, place_of};

impl Link {
    fn on_group<T>(&self, call: impl FnOnce(&mut Group) -> Result<T, Error>) -> Result<T> {
        self.collective(|| None, |group, _| Ok(Some(call(group)?)))?.context("the strategy is not connected")
    }
}

impl Elastic for Link {
    fn roster(&self) -> Result<Roster> {
        self.on_group(|group| {
            let (rank, size) = (group.rank(), group.world_size());
            Ok(Roster { generation: group.generation(), rank, size, is_waiting: group.is_joining() })
        })
    }

    fn has_joiners(&self) -> bool {
        self.on_group(|group| Ok(group.has_joiners())).unwrap_or(false)
    }

    fn admit(&self) -> Result<()> {
        self.on_group(|group| {
            let before = group.launched_ranks();
            despite_losses(group, Group::admit)?;
            let mut new = group.launched_ranks();
            new.retain(|rank| !before.contains(rank));
            if group.rank() == 0 && !new.is_empty() {
                tracing::info!("rank(s) {new:?} have joined; going on with {}", group.world_size());
            }
            place_of(group).map(drop)
        })
    }

    fn enter(&self) -> Result<Place> {
        self.on_group(|group| group.enter().and_then(|()| place_of(group)))
    }

    fn withdraw(&self) {
        _ = self.on_group(|group| {
            group.withdraw();
            Ok(())
        });
    }
}
