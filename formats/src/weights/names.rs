//! What an array's name says: whether it is weights or biases, and of which layer.

use anyhow::{Result, ensure};
use lockstep_common::natural_order;

const MAX_NAME_BYTES: usize = 1000;

const WEIGHTS: &[&str] = &["weight", "weights", "kernel", "coef", "coefs"];
const BIASES: &[&str] = &["bias", "biases", "intercept", "intercepts", "offset"];
/// `ih` and `ho` are short for "input to hidden" and "hidden to output".
const FIRST: &[&str] = &["in", "input", "first", "ih"];
const LAST: &[&str] = &["out", "output", "last", "final", "head", "classifier", "logits", "ho"];

pub(super) struct Name {
    pub text: String,
    pub role: Option<Role>,
    /// Its words and numbers in lower case, without the word for the role.
    pub layer: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Weights,
    Biases,
}

impl Name {
    pub fn new(text: &str) -> Result<Self> {
        let fits = text.len() <= MAX_NAME_BYTES;
        ensure!(fits, "an array's name is past the limit of {MAX_NAME_BYTES} bytes");
        let mut layer = words(text);
        let role = take_role(&mut layer);
        layer.retain(|word| !word.is_empty());
        Ok(Self { text: text.to_owned(), role, layer })
    }

    /// Whether the names put this layer before the other. The first word that differs decides, and
    /// for many pairs of names neither comes first.
    pub fn precedes(&self, other: &Self) -> bool {
        let shared = self.layer.iter().zip(&other.layer).take_while(|(a, b)| a == b).count();
        let (rest, other_rest) = (&self.layer[shared..], &other.layer[shared..]);
        let word = rest.first().map_or("", String::as_str);
        let other_word = other_rest.first().map_or("", String::as_str);
        if is_number(word) && is_number(other_word) {
            return natural_order(word) < natural_order(other_word);
        }
        // Keras and Haiku number from the second layer on: dense, dense_1.
        let is_repeat = is_number(other_word)
            && other_rest[1..] == *rest
            && other.text.contains(&format!("_{other_word}"));
        let rank = |word| i8::from(LAST.contains(word)) - i8::from(FIRST.contains(word));
        is_repeat || rank(&word) < rank(&other_word) || (word, other_word) == ("encoder", "decoder")
    }

    /// Whether the weights are stored as (inputs, outputs), if the name shows the library. PyTorch
    /// calls them `weight`, while Keras and Flax call them `kernel` and transpose them.
    pub fn is_transposed(&self) -> Option<bool> {
        match self.text.trim_end_matches(":0").rsplit(['.', '/']).next() {
            Some("weight") => Some(false),
            Some("kernel") => Some(true),
            _ => None,
        }
    }
}

/// `fc1.hiddenBias` has the words fc, 1, hidden and bias.
fn words(text: &str) -> Vec<String> {
    let characters: Vec<char> = text.chars().collect();
    let are_joined = |a: &char, b: &char| {
        let starts_word = a.is_lowercase() && b.is_uppercase();
        (a.is_ascii_digit() && b.is_ascii_digit())
            || (a.is_alphabetic() && b.is_alphabetic() && !starts_word)
    };
    let runs = characters.chunk_by(are_joined).filter(|run| run[0].is_alphanumeric());
    runs.map(|run| String::from_iter(run).to_lowercase()).collect()
}

/// Finds the role in a name's words, and removes it. A whole word such as `bias` is looked for
/// first, since a layer may be named `b`. Then a first letter counts, as in `W1` or `bh`.
fn take_role(words: &mut [String]) -> Option<Role> {
    for word in words.iter_mut().rev() {
        for (role, known) in [(Role::Weights, WEIGHTS), (Role::Biases, BIASES)] {
            if known.contains(&word.as_str()) {
                word.clear();
                return Some(role);
            }
        }
    }
    let word = words.iter_mut().rfind(|word| word.len() <= 3 && word.starts_with(['w', 'b']))?;
    Some(if word.remove(0) == 'w' { Role::Weights } else { Role::Biases })
}

fn is_number(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_digit())
}
