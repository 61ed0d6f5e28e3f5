//! Which weights are gathered together.

/// Groups neighbours, given by their paths and bytes. The weights of one element of a list, such as `layers.3`, stay
/// together, since they are used together. Groups are then joined while they stay within `most_bytes`.
pub(super) fn group<'a>(
    parameters: impl Iterator<Item = (&'a str, usize)>,
    most_bytes: usize,
) -> Vec<Vec<usize>> {
    let parameters: Vec<_> =
        parameters.enumerate().map(|(index, (path, bytes))| (index, layer_of(path), bytes)).collect();
    let (mut blocks, mut room) = (Vec::<Vec<_>>::new(), 0);
    for layer in parameters.chunk_by(|a, b| a.1 == b.1) {
        let (members, bytes) = (layer.iter().map(|it| it.0), layer.iter().map(|it| it.2).sum());
        match blocks.last_mut().filter(|_| bytes <= room) {
            Some(block) => block.extend(members),
            None => (_, room) = (blocks.push_mut(members.collect()), most_bytes),
        }
        room = room.saturating_sub(bytes);
    }
    blocks
}

/// The path up to its last index, or else its parent. An adapter's factors count as their weight.
fn layer_of(path: &str) -> &str {
    let path = path.split_once(".lora.").map_or(path, |(weight, _)| weight);
    let mut prefixes = path.rmatch_indices('.').map(|(end, _)| &path[..end]);
    let is_element =
        |prefix: &&str| prefix.rsplit('.').next().is_some_and(|name| name.parse::<usize>().is_ok());
    prefixes.clone().find(is_element).or_else(|| prefixes.next()).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    const PATHS: [&str; 8] = [
        "embedding.weight",
        "layers.0.attention.query.weight",
        "layers.0.norm.gamma",
        "layers.1.attention.query.weight",
        "layers.1.norm.gamma",
        "head.weight",
        "head.weight.lora.a",
        "head.bias",
    ];

    fn blocks(most_bytes: usize) -> Vec<Vec<usize>> {
        super::group(PATHS.into_iter().map(|path| (path, 10)), most_bytes)
    }

    #[test]
    fn a_layer_is_never_split_and_small_ones_are_joined() {
        assert_eq!(blocks(0), [vec![0], vec![1, 2], vec![3, 4], vec![5, 6, 7]]);
        assert_eq!(blocks(50), [vec![0, 1, 2, 3, 4], vec![5, 6, 7]]);
    }
}
