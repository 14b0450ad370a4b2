//! Makes text that came over a connection safe for a terminal or a log.

use lockstep_common::limits;

/// A name, cut short and with its control characters escaped.
pub fn printable(text: &str) -> String {
    let escape = |character: char| match character {
        '\'' | '"' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().take(limits::NAME_CHARACTERS).map(escape).collect()
}

/// The cause of a failed call, on one line.
pub fn describe(status: &tonic::Status) -> String {
    let message =
        if status.message().is_empty() { status.code().description() } else { status.message() };
    one_line(message)
}

pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
