//! Resolves the `devices` option against an accelerator's inventory.

use crate::error::{Result, refuse};
use crate::options::Devices;
use crate::{Accelerator, Inventory};

/// Cores can be shared without end, but a job beyond this is a slip of the keyboard.
const MOST_SHARES: usize = 1024;

/// The indices of one node's devices, each as the process that uses it numbers it.
pub(super) fn device_indices(
    devices: &Devices,
    accelerator: &dyn Accelerator,
    ranks_with_own_devices: Option<usize>,
) -> Result<Vec<usize>> {
    let name = accelerator.name();
    let (default, most) = match accelerator.inventory() {
        Inventory::Devices(0) => {
            refuse!("the accelerator `{name}` has no devices on this machine; choose another")
        }
        Inventory::Devices(count) => (count, count),
        Inventory::Cores(cores) => (1, cores.max(MOST_SHARES)),
    };
    match devices {
        Devices::Auto => Ok((0..default).collect()),
        Devices::Count(count) if (1..=most).contains(count) => Ok((0..*count).collect()),
        Devices::Count(count) if ranks_with_own_devices.is_some_and(|ranks| ranks * most == *count) => {
            Ok((0..most).cycle().take(*count).collect())
        }
        Devices::Count(count) => {
            refuse!("devices = {count} is out of range for `{name}` here; give 1 to {most}")
        }
        Devices::List(indices) if indices.is_empty() => {
            refuse!("devices = [] names no device; give an index, or `auto`")
        }
        Devices::List(indices) => {
            for (position, index) in indices.iter().enumerate() {
                if *index >= most {
                    refuse!("devices names index {index}, but `{name}` has 0 to {} here", most - 1);
                }
                if indices[..position].contains(index) {
                    refuse!("devices names index {index} twice; give each once");
                }
            }
            Ok(indices.clone())
        }
    }
}
