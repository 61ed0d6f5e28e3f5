//! A crate's API as lines, each of which a program may rely on.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use cargo_metadata::Package;
use public_api::Builder;
use regex::Regex;
use serde_json::Value;

/// The auto traits that programs rely on. The others come and go with private fields.
const AUTO_TRAITS: [&str; 2] = ["Send", "Sync"];

/// `json` is rustdoc's description of `package`.
pub(super) fn of(package: &Package, json: &Path) -> Result<String> {
    let items = |omits_auto_traits| {
        let builder = Builder::from_rustdoc_json(json).omit_blanket_impls(true);
        builder.omit_auto_trait_impls(omits_auto_traits).build().map(|api| Vec::from_iter(api.into_items()))
    };
    let plain: BTreeSet<_> = items(true)?.iter().map(ToString::to_string).collect();
    let rustdoc: Value = serde_json::from_slice(&fs::read(json)?)?;
    // The module that defines a type is private, so a path keeps only its crate, and not even that for
    // `core`, `alloc` and this crate.
    let own_crate = package.name.replace('-', "_");
    let modules =
        Regex::new(&format!(r"\b(?:(?:core|alloc|{own_crate})::|([a-z]\w*::))(?:[a-z]\w*::)*([A-Z])"))?;
    let own_name = Regex::new(r"^(?:#\[\w+\] )*pub (?:unsafe )?(?:const )?(?:\w+ )?[\w:]+")?;

    let mut lines = Vec::from_iter(package.features.keys().map(|name| format!("feature {name}")));
    let mut seen = BTreeSet::new();
    for item in items(false)? {
        let full = item.to_string();
        let entry = &rustdoc["index"][item.id().0.to_string()];
        // The line of a trait's `impl` stands for its methods.
        let parent = item.parent_id().map(|parent| &rustdoc["index"][parent.0.to_string()]["inner"]["impl"]);
        if entry["inner"]["function"].is_object() && parent.is_some_and(|parent| parent["trait"].is_object())
        {
            continue;
        }
        let (name, rest) = full.split_at(own_name.find(&full).map_or(0, |name| name.end()));
        let line =
            format!("{name}{}{}", modules.replace_all(rest, "${1}${2}"), required_members(entry, &rustdoc));
        let is_relied_on =
            plain.contains(&full) || AUTO_TRAITS.iter().any(|auto| line.contains(&format!(" {auto} for ")));
        if is_relied_on && seen.insert(line.clone()) {
            lines.push(line);
        }
    }
    Ok(lines.join("\n") + "\n")
}

/// What a program must spell out in full, so that adding to it breaks the program: the required items of a
/// trait, and the variants or fields of an exhaustive type.
fn required_members(item: &Value, rustdoc: &Value) -> String {
    let (inner, is_open) =
        (&item["inner"], item["attrs"].as_array().is_some_and(|all| all.contains(&"non_exhaustive".into())));
    let fields = &inner["struct"]["kind"]["plain"];
    let variant_fields = &inner["variant"]["kind"]["struct"];
    let members = match () {
        () if inner["trait"].is_object() => &inner["trait"]["items"],
        () if is_open => return String::new(),
        () if inner["enum"].is_object() => &inner["enum"]["variants"],
        () if fields["has_stripped_fields"] == false => &fields["fields"],
        () if variant_fields.is_object() => &variant_fields["fields"],
        () => return String::new(),
    };
    let members = members.as_array().into_iter().flatten().map(|id| &rustdoc["index"][id.to_string()]);
    let required = members.filter(|member| member["inner"]["function"]["has_body"] != true);
    let names: BTreeSet<_> = required.filter_map(|member| member["name"].as_str()).collect();
    format!(" {{ {} }}", Vec::from_iter(names).join(", "))
}
