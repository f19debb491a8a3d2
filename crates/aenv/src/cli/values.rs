//! Values as people type and read them.

use std::collections::BTreeMap;

use anyhow::ensure;
use jiff::Timestamp;

const UNITS: [(char, u64); 4] = [('d', 86_400), ('h', 3_600), ('m', 60), ('s', 1)];

/// Parses `KEY=VALUE`.
pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

/// Refuses a key with two values, of which a map would drop one.
pub fn distinct(pairs: Vec<(String, String)>) -> anyhow::Result<BTreeMap<String, String>> {
    let mut map = BTreeMap::new();
    for (key, value) in pairs {
        let first = map.entry(key.clone()).or_insert_with(|| value.clone());
        ensure!(*first == value, "{key} is given two values; give it one");
    }
    Ok(map)
}

/// Such as `a=1, b=2`.
pub fn pairs(map: &BTreeMap<String, String>) -> String {
    Vec::from_iter(map.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
}

/// Parses a number of seconds, or a number with a unit.
pub fn seconds(text: &str) -> Result<u64, &'static str> {
    let with_unit = UNITS.iter().find_map(|(unit, scale)| Some((text.strip_suffix(*unit)?, *scale)));
    let (number, scale) = with_unit.unwrap_or((text, 1));
    let seconds = number.parse().ok().and_then(|number: u64| number.checked_mul(scale));
    seconds.ok_or("write whole seconds, or a whole number with a unit, such as 90s, 10m, 2h or 1d")
}

/// Parses a number of MiB, or a size with a unit, which is rounded up to whole MiB.
pub fn size<T: TryFrom<u64>>(text: &str) -> Result<T, &'static str> {
    let with_unit = || aenv_api::units::bytes(text).filter(|_| text.ends_with(char::is_alphabetic));
    let mebibytes = text.parse().ok().or_else(|| Some(with_unit()?.div_ceil(1 << 20)));
    let mebibytes = mebibytes.ok_or("write a whole number of MiB, or a number with a unit, such as 512M or 2G")?;
    T::try_from(mebibytes).map_err(|_| "that is too large; a number without a unit counts MiB")
}

/// Parses a number of CPUs, of which Docker also takes fractions.
pub fn cpus(text: &str) -> Result<u32, &'static str> {
    let whole = text.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
    whole.map_or(text, |(whole, _)| whole).parse().map_err(|_| "write a whole number of CPUs, such as 1 or 2")
}

/// Such as `5m ago` or `in 2h`.
pub fn relative(time: Timestamp) -> String {
    let ahead = time.as_second() - Timestamp::now().as_second();
    let distance = ahead.unsigned_abs();
    let (unit, scale) = UNITS.into_iter().find(|(_, scale)| distance >= 2 * scale).unwrap_or(('s', 1));
    let count = (distance + scale / 2) / scale;
    if ahead > 0 { format!("in {count}{unit}") } else { format!("{count}{unit} ago") }
}

pub fn mebibytes(count: u32) -> String {
    format!("{count} MiB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units() {
        assert_eq!(["0", "90", "90s", "10m", "2h", "1d"].map(seconds), [0, 90, 90, 600, 7_200, 86_400].map(Ok));
        for text in ["", "m", "-1", "1.5h", "5ms", "18446744073709551615d"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_take_units_and_are_otherwise_mebibytes() {
        let texts = ["512", "512m", "2G", "2gb", "1.5GiB", "1025k"];
        assert_eq!(texts.map(size::<u32>), [512, 512, 2048, 2048, 1536, 2].map(Ok));
        for text in ["", "G", "-1", "1.5", "2,5G", "2X", "4294967296", "9P"] {
            assert!(size::<u32>(text).is_err(), "{text}");
        }
    }

    #[test]
    fn cpus_are_whole() {
        assert_eq!(["2", "2.0", "10.00"].map(cpus), [2, 2, 10].map(Ok));
        assert!(["", "0.5", "1.05", "-1", ".0"].iter().all(|text| cpus(text).is_err()));
    }

    #[test]
    fn pairs_split_at_the_first_sign() {
        assert_eq!(pair("a=b=c"), Ok(("a".into(), "b=c".into())));
        assert!(pair("a").is_err() && pair("=b").is_err());
    }
}
