//! Variables and quotes in the words of a Dockerfile.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

type Variables = BTreeMap<String, String>;

const MAX_DEPTH: usize = 32;
/// Linux passes no longer variable to a program.
const MAX_REPLACED_SIZE: usize = 128 << 10;

/// Replaces variables, and removes quotes and backslashes. An error says what is wrong with the word.
pub fn expand(word: &str, variables: &Variables) -> Result<String, String> {
    Reader::new(word, Some(variables)).word(None, false)
}

/// Replaces variables in text where quotes mean nothing, and a backslash escapes only `$` and itself.
pub fn expand_document(text: &str, variables: &Variables) -> Result<String, String> {
    Reader::new(text, Some(variables)).quoted(None)
}

/// Checks the syntax of a word or a document, and returns the names of the variables that it uses.
pub fn references(text: &str, is_document: bool) -> Result<Vec<String>, String> {
    let mut reader = Reader::new(text, None);
    if is_document { reader.quoted(None) } else { reader.word(None, false) }?;
    Ok(reader.names)
}

/// The word that expands to `text`.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

struct Reader<'a> {
    letters: Peekable<Chars<'a>>,
    /// Absent when only the syntax is checked.
    variables: Option<&'a Variables>,
    names: Vec<String>,
    depth: usize,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str, variables: Option<&'a Variables>) -> Self {
        Self { letters: text.chars().peekable(), variables, names: Vec::new(), depth: 0 }
    }

    /// The next letter before `end`, which must come unless it is `None`.
    fn before(&mut self, end: Option<char>) -> Result<Option<char>, String> {
        match (self.letters.next(), end) {
            (None, Some(end)) => Err(format!("a closing {end} is missing")),
            (letter, _) => Ok(letter.filter(|_| letter != end)),
        }
    }

    /// A pattern keeps its backslashes, which tell a literal `*` from a wildcard.
    fn word(&mut self, end: Option<char>, is_pattern: bool) -> Result<String, String> {
        let mut text = String::new();
        while let Some(letter) = self.before(end)? {
            match letter {
                '\\' => text.extend(is_pattern.then_some('\\').into_iter().chain(self.letters.next())),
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

    /// A shell's positional and special parameters are names too, which nothing ever sets.
    fn name(&mut self) -> String {
        if let Some(special) = self.letters.next_if(|next| "@*#?-$!".contains(*next)) {
            return special.into();
        }
        let is_number = self.letters.peek().is_some_and(char::is_ascii_digit);
        let belongs =
            |next: &char| if is_number { next.is_ascii_digit() } else { next.is_alphanumeric() || *next == '_' };
        std::iter::from_fn(|| self.letters.next_if(belongs)).collect()
    }

    fn variable(&mut self) -> Result<String, String> {
        let braced = self.letters.next_if_eq(&'{').is_some();
        let name = self.name();
        if name.is_empty() {
            return if braced { Err("a variable's name must follow ${".into()) } else { Ok("$".into()) };
        }
        self.names.push(name.clone());
        let value = self.variables.and_then(|variables| variables.get(&name)).cloned();
        if !braced {
            return Ok(value.unwrap_or_default());
        }
        if self.depth == MAX_DEPTH {
            return Err(format!("variables are nested more than {MAX_DEPTH} deep"));
        }
        self.depth += 1;
        let text = self.modified(&name, value);
        self.depth -= 1;
        text
    }

    /// Reads what follows `${name`.
    fn modified(&mut self, name: &str, value: Option<String>) -> Result<String, String> {
        const END: Option<char> = Some('}');
        let colon = self.letters.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(colon && value.is_empty()));
        match (colon, self.before(END)?) {
            (false, None) => Ok(value.unwrap_or_default()),
            (_, Some('-')) => Ok(value.unwrap_or(self.word(END, false)?)),
            (_, Some('+')) => Ok(value.and(Some(self.word(END, false)?)).unwrap_or_default()),
            (_, Some('?')) => match (self.word(END, false)?, value) {
                (message, None) if self.variables.is_some() && message.is_empty() => {
                    Err(format!("{name} needs a value"))
                }
                (message, None) if self.variables.is_some() => Err(format!("{name}: {message}")),
                (_, value) => Ok(value.unwrap_or_default()),
            },
            (false, Some(operator @ ('#' | '%' | '/'))) => {
                let doubled = self.letters.next_if_eq(&operator).is_some();
                let value: Vec<char> = value.unwrap_or_default().chars().collect();
                if operator == '/' {
                    let pattern = parse_pattern(&self.word(Some('/'), true)?);
                    replace(&value, &pattern, &self.word(END, false)?, doubled)
                } else {
                    Ok(trim(value, parse_pattern(&self.word(END, true)?), operator == '%', doubled))
                }
            }
            (_, other) => {
                let form = format!("${{{name}{}{}", if colon { ":" } else { "" }, other.unwrap_or('}'));
                Err(format!("{form} is not a substitution; Docker has :- - :+ + :? ? # ## % %% / and //"))
            }
        }
    }
}

enum Token {
    Letter(char),
    AnyLetter,
    AnyText,
}

fn parse_pattern(pattern: &str) -> Vec<Token> {
    let mut letters = pattern.chars();
    let token = || match letters.next()? {
        '*' => Some(Token::AnyText),
        '?' => Some(Token::AnyLetter),
        '\\' => Some(Token::Letter(letters.next().unwrap_or('\\'))),
        letter => Some(Token::Letter(letter)),
    };
    std::iter::from_fn(token).collect()
}

/// The lengths, in ascending order, of the beginnings of `text` that match.
fn matches(text: &[char], pattern: &[Token]) -> Vec<usize> {
    pattern.iter().fold(vec![0], |ends, token| match token {
        Token::AnyText => ends.first().map_or_else(Vec::new, |first| (*first..=text.len()).collect()),
        _ => {
            let fits = |found: &char| !matches!(token, Token::Letter(letter) if letter != found);
            ends.into_iter().filter(|end| text.get(*end).is_some_and(fits)).map(|end| end + 1).collect()
        }
    })
}

fn trim(mut text: Vec<char>, mut pattern: Vec<Token>, from_end: bool, longest: bool) -> String {
    if from_end {
        text.reverse();
        pattern.reverse();
    }
    let lengths = matches(&text, &pattern);
    let rest = text[*if longest { lengths.last() } else { lengths.first() }.unwrap_or(&0)..].iter();
    if from_end { rest.rev().collect() } else { rest.collect() }
}

fn replace(mut text: &[char], pattern: &[Token], replacement: &str, everywhere: bool) -> Result<String, String> {
    let mut result = String::new();
    while let Some(first) = text.first() {
        let length = matches(text, pattern).pop().unwrap_or(0);
        if length == 0 {
            result.push(*first);
        } else {
            result += replacement;
        }
        text = &text[length.max(1)..];
        if result.len() > MAX_REPLACED_SIZE {
            return Err(format!("a substitution gives more than {} KiB", MAX_REPLACED_SIZE >> 10));
        }
        if length > 0 && !everywhere {
            break;
        }
    }
    result.extend(text);
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables() -> Variables {
        [("A", "a b"), ("EMPTY", ""), ("FILE", "/src/app.tar.gz"), ("STAR", "a*é*")]
            .map(|(name, value)| (name.into(), value.into()))
            .into()
    }

    #[test]
    fn every_form_agrees_with_bash() {
        let words = r#"$A ${A}x $Ax "$A" '$A' \$A "\$A\n\"" a\'b $ x$/ $1x ${A:-d} ${EMPTY:-d} ${EMPTY-d} ${NO-d}
            ${NO:-${NO:-$A}} ${NO:-"}"} ${A:+p} ${EMPTY:+p} ${EMPTY+p} ${NO+p} ${A:?} ${EMPTY?} ${FILE#*/} ${FILE##*/}
            ${FILE%.*} ${FILE%%.*} ${FILE#x} ${FILE%.??} ${NO#*} ${FILE/a/_} ${FILE//a/_} ${FILE/a*r/} ${FILE//\//-}
            ${FILE//?/x} ${STAR/\*/+} ${STAR%?\*} ${STAR/*/$A}"#;
        for word in words.split_whitespace() {
            let mut bash = std::process::Command::new("bash");
            bash.args(["-c", &format!("x={word}; printf %s \"$x\"")]).envs(variables()).env("LC_ALL", "C.UTF-8");
            let expected = String::from_utf8(bash.output().unwrap().stdout).unwrap();
            assert_eq!(expand(word, &variables()), Ok(expected), "{word}");
        }
    }

    #[test]
    fn faults_are_named() {
        let deep = "${A:-".repeat(100_000);
        let large = format!("${{FILE//?/{}}}", "x".repeat(10_000));
        for (word, message) in [
            ("\"a", "a closing \" is missing"),
            ("${A", "a closing } is missing"),
            ("${}", "name must follow"),
            ("${A:1}", "${A:1 is not a substitution"),
            ("${A^^}", "${A^ is not a substitution"),
            ("${EMPTY:?}", "EMPTY needs a value"),
            ("${NO?say which}", "NO: say which"),
            (&deep, "nested"),
            (&large, "more than 128 KiB"),
        ] {
            assert!(expand(word, &variables()).unwrap_err().contains(message), "{message}");
        }
    }

    #[test]
    fn documents_keep_their_quotes_and_quoting_is_undone() {
        assert_eq!(expand_document("'$A' \"\\$A\" \\n", &variables()).unwrap(), "'a b' \"$A\" \\n");
        let text = "it's \"$A\" \\ ${";
        assert_eq!(expand(&quote(text), &variables()).unwrap(), text);
    }

    #[test]
    fn references_need_no_values() {
        assert_eq!(references("${A:?}/${B:-$C}'$D'", false).unwrap(), ["A", "B", "C"]);
        assert_eq!(references("it's $D", true).unwrap(), ["D"]);
    }
}
