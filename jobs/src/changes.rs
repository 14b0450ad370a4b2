//! How a job's settings differ from the recipe that it was made from.

use lockstep_common::Recipe;

/// Each key of `recipe` that has another value in `base`, as `--set` would give it. The data is
/// left out, since the status shows that by itself.
pub fn changes(base: &Recipe, recipe: &Recipe) -> Vec<String> {
    let (base, own) = (base.to_toml(), recipe.to_toml());
    let changed =
        recipe_entries(&own).filter(|setting| recipe_entries(&base).all(|other| other != *setting));
    changed.filter(|(key, _)| *key != "data").map(|(key, value)| format!("{key}={value}")).collect()
}

/// The keys and values of a recipe as [`Recipe::to_toml`] writes it, without spaces and quotes.
pub fn recipe_entries(toml: &str) -> impl Iterator<Item = (&str, String)> {
    let entries = toml.lines().filter_map(|line| line.split_once(" = "));
    entries.map(|(key, value)| (key, value.replace([' ', '"'], "")))
}
