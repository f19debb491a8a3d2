//! The values of flags, as Docker reads them.

/// Takes a flag's quotes and backslashes away, and leaves its variables.
pub fn unquote(value: &str) -> String {
    let mut text = String::new();
    let mut quote = None;
    let mut letters = value.chars();
    while let Some(letter) = letters.next() {
        match (quote, letter) {
            (None | Some('"'), '\\') => text.extend(letters.next()),
            (None, '"' | '\'') => quote = Some(letter),
            (Some(open), _) if letter == open => quote = None,
            _ => text.push(letter),
        }
    }
    text
}

/// Splits a line of CSV, where double quotes around a field protect its commas.
pub fn fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut is_quoted = false;
    let mut letters = line.chars().peekable();
    while let Some(letter) = letters.next() {
        match letter {
            '"' if is_quoted && letters.next_if_eq(&'"').is_some() => field.push('"'),
            '"' if is_quoted || field.is_empty() => is_quoted = !is_quoted,
            ',' if !is_quoted => fields.push(std::mem::take(&mut field)),
            _ => field.push(letter),
        }
    }
    fields.push(field);
    fields
}

/// An option that is named with no value is on.
pub fn boolean(name: &str, value: &str) -> Result<bool, String> {
    match &*value.to_ascii_lowercase() {
        "" | "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(format!("{name} is true or false, not {value}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_read() {
        assert_eq!(fields(&unquote(r#"a="b c",\"d=e,f\",'g'"#)), ["a=b c", "d=e,f", "g"]);
    }
}
