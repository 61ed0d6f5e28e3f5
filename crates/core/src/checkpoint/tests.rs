//! Saving and reading through a storage that is no file system.

use std::io::{self, Cursor};
use std::sync::{Arc, Mutex};

use burn::store::bridge;
use burn::tensor::TensorData;

use super::listing::{RecordHeader, newest};
use super::storage::{Fill, Reader};
use super::*;
use crate::options::Options;
use crate::state::TensorSink;
use crate::{Single, Strategy, Topology, strategy};

#[derive(Default)]
struct InMemory(Mutex<BTreeMap<PathBuf, Vec<u8>>>);

impl Storage for InMemory {
    fn dir(&self) -> PathBuf {
        "memory:".into()
    }

    fn list(&self) -> Vec<String> {
        let files = self.0.lock().unwrap();
        let manifests =
            files.keys().filter(|file| file.starts_with("memory:") && file.ends_with(MANIFEST_FILE));
        manifests.map(|file| file.iter().nth(1).unwrap().to_str().unwrap().to_owned()).collect()
    }

    fn files_in(&self, _: &Path) -> io::Result<Vec<String>> {
        unreachable!("one rank waits for no shard")
    }

    fn get(&self, file: &Path) -> io::Result<(Box<dyn Reader>, u64)> {
        let content = self.0.lock().unwrap().get(file).cloned().ok_or(io::ErrorKind::NotFound)?;
        Ok((Box::new(Cursor::new(content.clone())), content.len() as u64))
    }

    fn put(&self, file: &Path, fill: Fill) -> Result<()> {
        let mut content = Vec::new();
        fill(&mut content).unwrap();
        self.put_atomically(file, &content)
    }

    fn put_atomically(&self, file: &Path, content: &[u8]) -> Result<()> {
        self.0.lock().unwrap().insert(file.to_owned(), content.to_vec());
        Ok(())
    }

    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let content = self.0.lock().unwrap()[from].clone();
        self.put_atomically(to, &content)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.copy(from, to)
    }

    fn stage(&self, count: usize) -> Result<Vec<PathBuf>> {
        assert_eq!(count, 1);
        Ok(vec!["staged".into()])
    }

    fn stage_shards(&self) -> Result<PathBuf> {
        Ok("shards".into())
    }

    fn commit(&self) -> Result<()> {
        let staged = Path::new("staged");
        for name in RecordHeader::read(self, staged).unwrap().names {
            for file in names::REQUIRED_FILES.into_iter().chain([MANIFEST_FILE]) {
                self.copy(&staged.join(file), &self.path(&name).join(file))?;
            }
        }
        Ok(())
    }

    fn abort(&self) {}

    fn remove(&self, name: &str) -> Result<()> {
        self.0.lock().unwrap().retain(|file, _| !file.starts_with(self.path(name)));
        Ok(())
    }

    fn is_shared(&self) -> bool {
        true
    }
}

#[test]
fn checkpoints_are_saved_chosen_and_read_through_the_storage_alone() -> Result<()> {
    let storage = Arc::new(InMemory::default());
    let single: Arc<dyn Strategy> = Arc::new(Single);
    let mesh = strategy::connect(&single, Topology::new(1, 1, 1), &Options::default())?;
    let mut writer = Writer::new(storage.clone(), mesh, Writers::FirstRank, Default::default(), false);
    for (name, value) in [("older", 1_f32), ("newer", 2.0)] {
        let record = Record { names: vec![name.to_owned()], is_exact: true, ..Record::default() };
        let whole = vec![bridge::from_data(TensorData::from([value]), "weight".to_owned(), None)];
        let weights = SavedWeights { whole, shards: Vec::new() };
        writer.start(
            vec![Snapshot { record, weights, training_weights: None }],
            TensorSink::default(),
            vec![],
        )?;
        writer.wait()?;
    }
    let newest_value = || -> Result<_> {
        let weights = newest(storage.as_ref())?.unwrap().into_weights()?;
        Ok(bridge::to_data(&weights[0]).unwrap().try_into_vec_as::<f32>().unwrap())
    };
    assert_eq!(newest_value()?, [2.0]);
    storage.put_atomically(&storage.path("newer").join(MODEL_FILE), b"damaged")?;
    assert_eq!(newest_value()?, [1.0]);
    Ok(())
}
