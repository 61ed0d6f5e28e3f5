//! Decides whether a job can use NCCL, alike on all of its ranks.

use std::collections::BTreeMap;

use anyhow::Result;

use super::watchdog::Gather;

const PROBLEM: &str = "!";

/// What keeps the job from using NCCL, if anything does. `own` is this rank's GPUs by UUID, or its problem.
pub(super) fn obstacle(gather: &Gather, own: Result<Vec<&str>, String>) -> Result<Option<String>> {
    let answer = own.map_or_else(|problem| format!("{PROBLEM}{problem}"), |gpus| gpus.join(" "));
    let mut owners = BTreeMap::new();
    for (rank, answer) in gather(answer.as_bytes())?.into_iter().enumerate() {
        let answer = String::from_utf8(answer)?;
        if let Some(problem) = answer.strip_prefix(PROBLEM) {
            return Ok(Some(format!("on rank {rank}, {problem}")));
        }
        for gpu in answer.split(' ') {
            if let Some(owner) = owners.insert(gpu.to_owned(), rank) {
                return Ok(Some(format!("ranks {owner} and {rank} share {gpu}, and NCCL needs one each")));
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_rank_without_the_library_or_a_gpu_of_its_own_decides_for_all() {
        let gather = |own: &[u8]| Ok(vec![b"GPU-a GPU-b".to_vec(), own.to_vec()]);
        let verdict = |own| obstacle(&gather, own).unwrap();
        assert_eq!(verdict(Ok(vec!["GPU-c", "GPU-d"])), None);
        assert_eq!(verdict(Err("it is missing".into())).unwrap(), "on rank 1, it is missing");
        assert!(verdict(Ok(vec!["GPU-c", "GPU-b"])).unwrap().starts_with("ranks 0 and 1 share GPU-b"));
    }
}
