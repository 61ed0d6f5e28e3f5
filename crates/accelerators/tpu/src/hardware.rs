//! Finds TPUs on the PCI bus, with neither libtpu nor the network.

use std::fs;
use std::path::Path;

pub(crate) const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// The PCI vendor id, which Google's network cards and disks have too.
const GOOGLE: &str = "0x1ae0";

/// Each chip's PCI id, and how many devices libtpu makes of it.
const CHIPS: [(&str, usize); 6] = [
    ("0x0027", 2), // v2 and v3
    ("0x005e", 1), // v4
    ("0x0062", 1), // v5p
    ("0x0063", 1), // v5e
    ("0x006f", 1), // v6e
    ("0x0076", 2), // 7x
];

pub(crate) fn count_cores(pci_devices: &Path) -> usize {
    let cores = |entry: fs::DirEntry| {
        let has = |file, id| fs::read_to_string(entry.path().join(file)).is_ok_and(|text| text.trim() == id);
        CHIPS.iter().find(|(id, _)| has("vendor", GOOGLE) && has("device", id)).map(|(_, cores)| cores)
    };
    fs::read_dir(pci_devices).into_iter().flatten().flatten().filter_map(cores).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_bus(devices: &[(&str, &str)]) -> usize {
        let bus = tempfile::tempdir().unwrap();
        for (slot, (vendor, device)) in devices.iter().enumerate() {
            let folder = bus.path().join(format!("0000:00:{slot:02}.0"));
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("vendor"), format!("{vendor}\n")).unwrap();
            fs::write(folder.join("device"), format!("{device}\n")).unwrap();
        }
        count_cores(bus.path())
    }

    #[test]
    fn only_googles_tpus_count_and_an_old_chip_counts_twice() {
        let (network_card, other_vendor) = ((GOOGLE, "0x0042"), ("0x8086", "0x0063"));
        assert_eq!(on_bus(&[network_card, other_vendor]), 0);
        assert_eq!(on_bus(&[network_card, (GOOGLE, "0x0063"), (GOOGLE, "0x0063")]), 2);
        assert_eq!(on_bus(&[(GOOGLE, "0x0027"); 4]), 8);
        assert_eq!(count_cores(Path::new("no such folder")), 0);
    }
}
