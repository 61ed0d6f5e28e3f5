//! NVIDIA's figures about its cards, under `nvidia-smi`'s names and in its units.

const MIB: f64 = (1 << 20) as f64;

/// How to report the memory in use on all the GPUs that the process can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryProfile {
    /// The least and the most, as `memory.used.min` and `memory.used.max`.
    MinMax,
    /// Each GPU's, as `memory.used.gpu0` and so on.
    All,
}

/// One reading of one card. A field is `None` if the card lacks that sensor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Card {
    pub(crate) used_bytes: Option<u64>,
    pub(crate) free_bytes: Option<u64>,
    pub(crate) busy_percent: Option<u32>,
    pub(crate) memory_busy_percent: Option<u32>,
    pub(crate) fan_percent: Option<u32>,
    pub(crate) celsius: Option<u32>,
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / MIB
}

fn present<N: Into<String>>(figures: impl IntoIterator<Item = (N, Option<f64>)>) -> Vec<(String, f64)> {
    figures.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

impl Card {
    pub(crate) fn stats(&self) -> Vec<(String, f64)> {
        present([
            ("utilization.gpu", self.busy_percent.map(f64::from)),
            ("memory.used", self.used_bytes.map(mebibytes)),
            ("memory.free", self.free_bytes.map(mebibytes)),
            ("utilization.memory", self.memory_busy_percent.map(f64::from)),
            ("fan.speed", self.fan_percent.map(f64::from)),
            ("temperature.gpu", self.celsius.map(f64::from)),
        ])
    }
}

impl MemoryProfile {
    pub(crate) fn of(self, cards: &[Card]) -> Vec<(String, f64)> {
        let used = cards.iter().map(|card| card.used_bytes.map(mebibytes));
        match self {
            Self::MinMax => present([
                ("memory.used.min", used.clone().flatten().reduce(f64::min)),
                ("memory.used.max", used.flatten().reduce(f64::max)),
            ]),
            Self::All => {
                present(used.enumerate().map(|(index, used)| (format!("memory.used.gpu{index}"), used)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named<const N: usize>(figures: [(&str, f64); N]) -> Vec<(String, f64)> {
        figures.map(|(name, value)| (name.to_owned(), value)).into()
    }

    #[test]
    fn a_card_reports_only_the_sensors_that_it_has() {
        let fanless = Card {
            used_bytes: Some(3 << 20),
            free_bytes: Some(1 << 30),
            busy_percent: Some(97),
            memory_busy_percent: Some(40),
            fan_percent: None,
            celsius: Some(61),
        };
        let common = named([
            ("utilization.gpu", 97.0),
            ("memory.used", 3.0),
            ("memory.free", 1024.0),
            ("utilization.memory", 40.0),
        ]);
        assert_eq!(fanless.stats(), [common.clone(), named([("temperature.gpu", 61.0)])].concat());
        let with_fan = Card { fan_percent: Some(30), celsius: None, ..fanless };
        assert_eq!(with_fan.stats(), [common, named([("fan.speed", 30.0)])].concat());
    }

    #[test]
    fn the_memory_profile_gives_the_extremes_or_each_gpu() {
        let cards = [Some(5), None, Some(2), Some(9)]
            .map(|used| Card { used_bytes: used.map(|used| used << 20), ..Card::default() });
        assert_eq!(
            MemoryProfile::MinMax.of(&cards),
            named([("memory.used.min", 2.0), ("memory.used.max", 9.0)])
        );
        assert_eq!(
            MemoryProfile::All.of(&cards),
            named([("memory.used.gpu0", 5.0), ("memory.used.gpu2", 2.0), ("memory.used.gpu3", 9.0)])
        );
        assert_eq!(MemoryProfile::MinMax.of(&[]), []);
    }
}
