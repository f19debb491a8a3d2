//! Times and sizes as Docker's files write them.

/// A time such as `1m30s` or `0.5s`.
pub fn nanoseconds(text: &str) -> Option<i64> {
    add_up(text, false)
}

/// Like [`nanoseconds`], with the days and weeks that Compose files may also have.
pub fn nanoseconds_with_days(text: &str) -> Option<i64> {
    add_up(text, true)
}

fn add_up(mut text: &str, has_days: bool) -> Option<i64> {
    if text == "0" {
        return Some(0);
    }
    let mut total = 0.0;
    loop {
        let (number, rest) = leading_number(text)?;
        let (unit, rest) = rest.split_at(rest.find(is_numeral).unwrap_or(rest.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            "d" if has_days => 24.0 * 3600e9,
            "w" if has_days => 7.0 * 24.0 * 3600e9,
            _ => return None,
        };
        total += number * scale;
        if rest.is_empty() {
            return (total < i64::MAX as f64).then_some(total.round() as i64);
        }
        text = rest;
    }
}

/// A size such as `100m` or `1.5GiB`. Every unit is a power of 1024.
pub fn bytes(text: &str) -> Option<u64> {
    let (number, unit) = leading_number(text)?;
    let power = match &*unit.trim_start().to_ascii_lowercase() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        "p" | "pb" | "pib" => 5,
        _ => return None,
    };
    let size = number * 1024_f64.powi(power);
    (size < i64::MAX as f64).then_some(size as u64)
}

fn leading_number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) = text.split_at(text.find(|letter| !is_numeral(letter)).unwrap_or(text.len()));
    Some((number.parse().ok()?, rest))
}

fn is_numeral(letter: char) -> bool {
    letter.is_ascii_digit() || letter == '.'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_are_read() {
        assert_eq!(["0", "1m30s", ".5ms", "2µs"].map(nanoseconds), [0, 90_000_000_000, 500_000, 2000].map(Some));
        assert_eq!(["", "30", "s", "-1s", "1d", "1s2", "9999999h"].map(nanoseconds), [None; 7]);
        assert_eq!(["7", "2k", "1.5 GiB"].map(bytes), [7, 2048, 3 << 29].map(Some));
        assert_eq!(["", "m", "1x", "-1", "99999p"].map(bytes), [None; 5]);
        assert_eq!(nanoseconds_with_days("1w1d"), Some(8 * 86_400_000_000_000));
    }
}
