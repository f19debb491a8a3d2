//! A registry, or a path in one, as an operator writes it in a setting.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::name::{self, DOCKER_HUB, Reference};

/// Parsed from `HOST[:PORT][/PATH]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Prefix(String);

impl Prefix {
    pub(crate) fn covers(&self, image: &Reference) -> bool {
        name::is_under(image, &self.0)
    }
}

impl FromStr for Prefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut parts = Vec::from_iter(text.trim().trim_end_matches('/').split('/'));
        if let Some(host @ &mut "index.docker.io") = parts.first_mut() {
            *host = DOCKER_HUB;
        }
        let prefix = parts.join("/");
        if !name::starts_with_registry(&prefix) {
            return Err(Error::invalid(format!(
                "{text:?} is not a registry; write HOST[:PORT][/PATH] with no scheme, such as ghcr.io/team"
            )));
        }
        Ok(Self(prefix))
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_could_not_begin_a_full_name_is_refused() {
        for text in ["", "/", "team", "https://a.test", "a.test/Team", "a.test//x", "a.test/x:1", "*.a.test", "a b"] {
            assert!(text.parse::<Prefix>().is_err(), "{text}");
        }
    }
}
