//! `lockstep recipes`

use anyhow::{Context, Result};
use clap::Args;
use lockstep_common::recipe::BUILT_IN;

use crate::terminal;

/// List the built-in recipes, or print one as TOML
#[derive(Args)]
#[command(after_help = "Example:\n  lockstep recipes quick > mine.toml")]
pub struct Recipes {
    /// The recipe to print
    name: Option<String>,
}

impl Recipes {
    pub fn run(self) -> Result<()> {
        match self.name {
            Some(name) => terminal::print(built_in(&name)?.trim_end()),
            None => {
                let summary =
                    |text: &str| text.lines().take(1).collect::<String>().replace("# ", "");
                let rows = BUILT_IN.iter().map(|(name, text)| [name.to_string(), summary(text)]);
                terminal::print(&terminal::table(rows))
            }
        }
    }
}

pub fn built_in(name: &str) -> Result<&'static str> {
    let found = BUILT_IN.iter().find(|(known, _)| *known == name).map(|(_, text)| *text);
    found.with_context(|| {
        let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
        format!("no built-in recipe is named {name}; there are {}", names.join(", "))
    })
}
