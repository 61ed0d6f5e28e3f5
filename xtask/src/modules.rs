//! The direction of imports between the modules of one crate. Tests and doc comments are exempt.
//!
//! An import counts against the module that defines the item, whichever re-exports it goes through. A module
//! stands for everything under it, so only siblings are compared, and a child may use its parent's own items.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use proc_macro2::TokenTree;
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Attribute, Ident, ItemUse, Stmt, Token, UseTree, Visibility};

/// What one crate must obey, besides having no cycle.
struct Rules {
    source: &'static str,
    /// A module (`""` is the root) and its children from top to bottom. Unlisted children lie below these.
    orders: &'static [(&'static str, &'static [&'static str])],
    /// An identifier, and the only files that may name it. `lib.rs` may re-export it too.
    confined: &'static [(&'static str, &'static [&'static str])],
}

#[rustfmt::skip]
const RULES: &[Rules] = &[
    Rules {
        source: "crates/core/src",
        orders: &[
            ("", &["internal", "trainer", "run", "task", "callback", "context", "strategy", "engine", "checkpoint"]),
            ("engine", &["builder", "select", "saved", "optimizers", "gradients", "loss_scaling", "update", "weights", "initial_model", "exec", "sync"]),
        ],
        // The kind of parallelism is chosen once, at set-up.
        confined: &[("Division", &["topology.rs", "engine/select.rs"])],
    },
    Rules { source: "crates/collectives/src", orders: &[], confined: &[] },
];

pub(crate) fn check(root: &Path) -> Result<()> {
    let faults = RULES.iter().map(|rules| rules.faults(root)).collect::<Result<Vec<_>>>()?.concat();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    println!("the modules of {} crates keep to their layers", RULES.len());
    Ok(())
}

/// The segments of a path. A module's own start below `crate`.
type Segments = Vec<String>;

/// Which sibling imports which, with one of those imports as the evidence.
type Edges = BTreeMap<(Segments, Segments), String>;

impl Rules {
    fn faults(&self, root: &Path) -> Result<Vec<String>> {
        let mut tree = Tree::default();
        tree.read(&root.join(self.source), &[], "lib.rs".into())?;
        let (mut faults, mut edges) = (BTreeSet::new(), Edges::new());
        for (module, Module { file, paths, .. }) in &tree.0 {
            for (path, is_use) in paths {
                let site = format!("{}/{} names `{}`", self.source, file.display(), path.join("::"));
                for (name, files) in self.confined.iter().filter(|(name, _)| path.iter().any(|s| s == name)) {
                    if !(*is_use && module.is_empty() || files.iter().any(|ok| file == Path::new(ok))) {
                        let files = files.join(" or ");
                        faults.insert(format!("{site}; move the code that needs `{name}` to {files}"));
                    }
                }
                let Some((target, rest)) = tree.resolve(module, path) else { continue };
                if rest == ["*"] {
                    faults.insert(format!("{site}, which hides what it imports; list the items"));
                }
                if let Some(depth) = module.iter().zip(&target).position(|(own, other)| own != other) {
                    edges.entry((module[..=depth].to_vec(), target[..=depth].to_vec())).or_insert(site);
                }
            }
        }
        for (parent, order) in self.orders {
            let child =
                |name| Segments::from_iter(parent.split_terminator("::").chain([name]).map(From::from));
            let order = Vec::from_iter(order.iter().copied().map(child));
            for absent in order.iter().filter(|module| !tree.0.contains_key(*module)) {
                let name = absent.join("::");
                faults.insert(format!(
                    "{} has no module `{name}`; correct the order in {}",
                    self.source,
                    file!()
                ));
            }
            let level = |module| order.iter().position(|listed| listed == module).unwrap_or(order.len());
            for ((from, to), site) in edges.iter().filter(|((from, to), _)| level(to) < level(from)) {
                let (from, to) = (from.join("::"), to.join("::"));
                faults.insert(format!(
                    "{site}, but `{to}` lies above `{from}`; move the item down, or its user up"
                ));
            }
        }
        faults.extend(tree.0.keys().filter_map(|module| shortest_cycle(&edges, module)));
        Ok(Vec::from_iter(faults))
    }
}

/// Describes a cycle through `start`, in the same words from whichever of its modules the search begins.
fn shortest_cycle(edges: &Edges, start: &Segments) -> Option<String> {
    let (mut routes, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    let mut cycle = loop {
        let route = routes.pop_front()?;
        let next = || edges.keys().filter(|(from, _)| route.last() == Some(&from)).map(|(_, to)| to);
        if next().any(|to| to == start) {
            break route;
        }
        routes.extend(next().filter(|to| seen.insert(*to)).map(|to| [&route[..], &[to]].concat()));
    };
    let first = (0..cycle.len()).min_by_key(|&index| cycle[index])?;
    cycle.rotate_left(first);
    cycle.push(cycle[0]);
    let names = Vec::from_iter(cycle.iter().map(|module| module.join("::"))).join(" -> ");
    let sites = cycle.windows(2).map(|pair| format!("\n  {}", edges[&(pair[0].clone(), pair[1].clone())]));
    Some(format!(
        "the cycle {names} must go; move what they share to a module below them{}",
        String::from_iter(sites)
    ))
}

#[derive(Default)]
struct Tree(BTreeMap<Segments, Module>);

#[derive(Default)]
struct Module {
    /// Relative to the crate's source folder.
    file: PathBuf,
    /// Every path in its code, and whether that is in a `use`.
    paths: Vec<(Segments, bool)>,
    /// The names that its `use` items bind.
    aliases: BTreeMap<String, Segments>,
}

impl Tree {
    /// The module that `path` leads to from `module`, and the segments left over there.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<(Segments, Segments)> {
        let Some((head, rest)) = path.split_first() else { return Some((module.to_vec(), Vec::new())) };
        let child = [module, std::slice::from_ref(head)].concat();
        match (head.as_str(), self.0[module].aliases.get(head)) {
            ("crate", _) => self.resolve(&[], rest),
            ("self", _) => self.resolve(module, rest),
            ("super", _) => self.resolve(module.split_last()?.1, rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            // Without the guard, `use anyhow::anyhow` would lead to itself for ever.
            (_, Some(alias)) if alias[0] != *head => self.resolve(module, &[alias, rest].concat()),
            _ => Some((module.to_vec(), path.to_vec())),
        }
    }

    fn read(&mut self, source: &Path, module: &[String], file: PathBuf) -> Result<()> {
        let path = source.join(&file);
        self.0.insert(module.to_vec(), Module { file, ..Module::default() });
        let mut children = Vec::new();
        let scan = |input: ParseStream| self.scan(input, module, true, &mut children);
        let scanned = fs::read_to_string(&path)
            .map_err(anyhow::Error::from)
            .and_then(|text| Ok(scan.parse_str(&text)?));
        scanned.with_context(|| format!("cannot read {}", path.display()))?;
        children.iter().try_for_each(|child: &Segments| {
            let folder = PathBuf::from_iter(child);
            let flat = folder.with_extension("rs");
            self.read(source, child, if source.join(&flat).exists() { flat } else { folder.join("mod.rs") })
        })
    }

    /// Walks tokens and not a syntax tree, so that it sees into macros. Adds the modules that have a file of their
    /// own to `children`.
    fn scan(
        &mut self,
        input: ParseStream,
        module: &[String],
        is_top: bool,
        children: &mut Vec<Segments>,
    ) -> syn::Result<()> {
        while !input.is_empty() {
            let own = self.0.get_mut(module).expect("a module is added before it is scanned");
            if starts_test_code(input) && input.fork().parse::<Stmt>().is_ok() {
                input.parse::<Stmt>()?;
            } else if input.peek(Token![pub]) {
                // `pub(in crate::a)` imports nothing.
                input.parse::<Visibility>()?;
            } else if input.fork().parse::<ItemUse>().is_ok() {
                own.add_use(&input.parse::<ItemUse>()?.tree, &[], is_top);
            } else if input.peek(Token![mod]) && input.peek2(Ident) {
                input.parse::<Token![mod]>()?;
                let child = [module, &[input.parse::<Ident>()?.unraw().to_string()]].concat();
                if let TokenTree::Group(body) = input.parse()? {
                    let file = own.file.clone();
                    self.0.insert(child.clone(), Module { file, ..Module::default() });
                    (|body: ParseStream| self.scan(body, &child, true, children)).parse2(body.stream())?;
                } else {
                    children.push(child);
                }
            } else {
                match input.parse()? {
                    TokenTree::Group(group) => {
                        (|inner: ParseStream| self.scan(inner, module, false, children))
                            .parse2(group.stream())?;
                    }
                    TokenTree::Ident(head) => {
                        let mut path = vec![head.unraw().to_string()];
                        while input.peek(Token![::]) && input.peek3(Ident::peek_any) {
                            input.parse::<Token![::]>()?;
                            path.push(Ident::parse_any(input)?.unraw().to_string());
                        }
                        own.paths.push((path, false));
                    }
                    TokenTree::Punct(_) | TokenTree::Literal(_) => {}
                }
            }
        }
        Ok(())
    }
}

impl Module {
    /// A `use` inside a function binds no name that another module could import, so only `is_top` adds aliases.
    fn add_use(&mut self, tree: &UseTree, prefix: &[String], is_top: bool) {
        let with = |name: &Ident| {
            if name == "self" && !prefix.is_empty() {
                prefix.to_vec()
            } else {
                [prefix, &[name.unraw().to_string()]].concat()
            }
        };
        let (path, rename) = match tree {
            UseTree::Path(path) => return self.add_use(&path.tree, &with(&path.ident), is_top),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(tree, prefix, is_top));
            }
            UseTree::Glob(_) => ([prefix, &["*".to_owned()]].concat(), None),
            UseTree::Name(name) => (with(&name.ident), None),
            UseTree::Rename(rename) => (with(&rename.ident), Some(rename.rename.to_string())),
        };
        if let Some(name) = rename.or(path.last().cloned()).filter(|name| is_top && name != "*") {
            self.aliases.insert(name, path.clone());
        }
        self.paths.push((path, true));
    }
}

/// Whether the next attributes include `#[cfg(test)]` or `#[cfg(all(test, ..))]`.
fn starts_test_code(input: ParseStream) -> bool {
    let attributes = input.fork().call(Attribute::parse_outer).unwrap_or_default();
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    let mut conditions = lists.filter(|list| list.path.is_ident("cfg")).map(|list| list.tokens.to_string());
    conditions.any(|condition| condition == "test" || condition.replace(' ', "").starts_with("all(test,"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_RULES: Rules = Rules { source: "src", orders: &[], confined: &[] };

    fn faults(rules: Rules, files: &[(&str, &str)]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let path = root.path().join("src").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        rules.faults(root.path()).unwrap()
    }

    /// The faults of a crate in which `a` imports `b`, and `b` has `code`.
    fn faults_with_b(code: &str) -> Vec<String> {
        let lib = "mod a; mod b; pub use a::{A, A as Renamed};";
        faults(NO_RULES, &[("lib.rs", lib), ("a.rs", "use crate::b::B; pub struct A;"), ("b.rs", code)])
    }

    #[test]
    fn a_tree_that_imports_downwards_passes() {
        let rules = Rules { orders: &[("", &["a"]), ("a", &["x", "y"])], ..NO_RULES };
        let files = [
            ("lib.rs", "mod a; mod b; pub use rand; pub use b::B;"),
            ("a/mod.rs", "mod x; mod y; use x::X; use anyhow::anyhow; struct Own(X);"),
            ("a/x.rs", "use super::{Own, y::Y}; use burn::prelude::*; pub struct X(crate::B);"),
            ("a/y.rs", "use super::Own; pub struct Y(crate::rand::Rng);"),
            ("b.rs", "pub enum B { One } use B::*;"),
        ];
        assert_eq!(faults(rules, &files), [""; 0]);
    }

    #[test]
    fn a_cycle_is_printed_once_with_an_import_for_each_edge() {
        let files = [
            ("lib.rs", "mod a; mod b; mod c;"),
            ("a.rs", "use crate::c::C;"),
            ("b.rs", "use crate::a::A;"),
            ("c.rs", "mod inner;"),
            ("c/inner.rs", "use crate::b::B;"),
        ];
        let expected = "the cycle a -> c -> b -> a must go; move what they share to a module below them\n  \
                        src/a.rs names `crate::c::C`\n  src/c/inner.rs names `crate::b::B`\n  src/b.rs names `crate::a::A`";
        assert_eq!(faults(NO_RULES, &files), [expected]);
    }

    #[test]
    fn an_import_counts_however_it_is_written() {
        for code in [
            "use crate::{a::{self as other}};",
            "use crate::A;",
            "use super::Renamed;",
            "fn f() { use crate::a::A; }",
            "fn f() -> Vec<super::a::A> {}",
            "fn f() { println!(\"{}\", crate::A::new::<u8>()); }",
            "macro_rules! m { () => { $crate::A } }",
            "mod inline { use super::super::A; }",
            "#[cfg(test)] mod tests; #[cfg(not(test))] use crate::A;",
        ] {
            let found = faults_with_b(code);
            assert!(found.len() == 1 && found[0].contains("a -> b -> a"), "{code}: {found:?}");
        }
    }

    #[test]
    fn tests_comments_and_local_names_import_nothing() {
        for code in [
            "//! [`crate::A`]\n/// [`crate::A`]\nstruct B; // crate::A",
            "#[cfg(test)] use crate::A;",
            "/// Tests.\n#[cfg(all(test, unix))] pub(crate) mod tests { use crate::*; }",
            "impl B { #[cfg(test)] pub fn f(&self) -> crate::A {} }",
            "pub(super) fn f(a: u8) -> other::a::A {}",
        ] {
            assert_eq!(faults_with_b(code), [""; 0], "{code}");
        }
    }

    #[test]
    fn a_cycle_through_a_parents_imports_is_found() {
        let files = [
            ("lib.rs", "mod a;"),
            ("a/mod.rs", "mod x; mod y; use self::x::X; use y::Y;"),
            ("a/x.rs", "use super::Y;"),
            ("a/y.rs", "use super::X;"),
        ];
        assert!(faults(NO_RULES, &files)[0].starts_with("the cycle a::x -> a::y -> a::x "));
    }

    #[test]
    fn a_glob_of_a_module_fails() {
        assert_eq!(
            faults_with_b("use super::*;"),
            ["src/b.rs names `super::*`, which hides what it imports; list the items"]
        );
    }

    #[test]
    fn an_upward_import_fails_and_an_unlisted_module_is_at_the_bottom() {
        let lib = "mod p { mod a {} mod b { use super::a::A; } mod c { use super::b::B; } mod d { use super::c::C; } }";
        let found = faults(Rules { orders: &[("p", &["a", "b"])], ..NO_RULES }, &[("lib.rs", lib)]);
        let expected = [
            "src/lib.rs names `super::a::A`, but `p::a` lies above `p::b`; move the item down, or its user up",
            "src/lib.rs names `super::b::B`, but `p::b` lies above `p::c`; move the item down, or its user up",
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn a_listed_module_must_exist() {
        let found = faults(Rules { orders: &[("", &["a", "gone"])], ..NO_RULES }, &[("lib.rs", "mod a {}")]);
        assert!(found.len() == 1 && found[0].starts_with("src has no module `gone`"), "{found:?}");
    }

    #[test]
    fn a_confined_name_fails_outside_its_files() {
        let files = [
            ("lib.rs", "mod a; mod b; pub use a::Kind;"),
            ("a.rs", "pub enum Kind { One }"),
            ("b.rs", "/// A [`Kind`].\nfn f(k: u8) -> bool { matches!(k, crate::Kind::One) }"),
        ];
        let found = faults(Rules { confined: &[("Kind", &["a.rs"])], ..NO_RULES }, &files);
        assert_eq!(found, ["src/b.rs names `crate::Kind::One`; move the code that needs `Kind` to a.rs"]);
    }
}
