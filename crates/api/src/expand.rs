//! Variables and quotes in the words of a Dockerfile.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

type Variables = BTreeMap<String, String>;

/// Replaces variables, and removes quotes and backslashes. An error says what is wrong with the word.
pub fn expand(word: &str, variables: &Variables) -> Result<String, String> {
    Reader { letters: word.chars().peekable(), variables }.word(None)
}

/// Replaces variables in text where quotes mean nothing, and a backslash escapes only `$` and itself.
pub fn expand_document(text: &str, variables: &Variables) -> Result<String, String> {
    Reader { letters: text.chars().peekable(), variables }.quoted(None)
}

/// The word that expands to `text`.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

struct Reader<'a> {
    letters: Peekable<Chars<'a>>,
    variables: &'a Variables,
}

impl Reader<'_> {
    /// The next letter before `end`, which must come unless it is `None`.
    fn before(&mut self, end: Option<char>) -> Result<Option<char>, String> {
        match (self.letters.next(), end) {
            (None, Some(end)) => Err(format!("a closing {end} is missing")),
            (letter, _) => Ok(letter.filter(|_| letter != end)),
        }
    }

    fn word(&mut self, end: Option<char>) -> Result<String, String> {
        let mut text = String::new();
        while let Some(letter) = self.before(end)? {
            match letter {
                '\\' => text.extend(self.letters.next()),
                '$' => text += &self.variable()?,
                '"' => text += &self.quoted(Some('"'))?,
                '\'' => {
                    while let Some(letter) = self.before(Some('\''))? {
                        text.push(letter);
                    }
                }
                _ => text.push(letter),
            }
        }
        Ok(text)
    }

    fn quoted(&mut self, end: Option<char>) -> Result<String, String> {
        let mut text = String::new();
        while let Some(letter) = self.before(end)? {
            let is_escapable = |next: &char| matches!(next, '$' | '\\') || Some(*next) == end;
            match letter {
                '\\' => text.push(self.letters.next_if(is_escapable).unwrap_or(letter)),
                '$' => text += &self.variable()?,
                _ => text.push(letter),
            }
        }
        Ok(text)
    }

    fn variable(&mut self) -> Result<String, String> {
        let braced = self.letters.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.letters.next_if(|next| next.is_alphanumeric() || *next == '_')).collect();
        let value = self.variables.get(&name).cloned();
        if !braced {
            return Ok(if name.is_empty() { "$".to_owned() } else { value.unwrap_or_default() });
        }
        let empty_is_unset = self.letters.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        match self.before(Some('}'))? {
            None => Ok(value.unwrap_or_default()),
            Some('-') => Ok(value.unwrap_or(self.word(Some('}'))?)),
            Some('+') => Ok(value.and(Some(self.word(Some('}'))?)).unwrap_or_default()),
            Some(other) => Err(format!("'{other}' after ${{{name} is not supported")),
        }
    }
}
