//! Registries that are asked before the one that an image names.

use std::str::FromStr;

use crate::Error;
use crate::name::{self, DOCKER_HUB, Reference, starts_with_registry};

/// Parsed from `REGISTRY=HOST[:PORT][/PATH]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror {
    registry: String,
    /// What takes the registry's place in a name.
    prefix: String,
}

impl Mirror {
    /// `prefix` is a host, with or without a port and a path.
    pub fn of_docker_hub(prefix: &str) -> Self {
        Self { registry: DOCKER_HUB.to_owned(), prefix: prefix.trim_end_matches('/').to_owned() }
    }

    /// The image's name in this mirror, if it is of the mirrored registry.
    pub(crate) fn rename(&self, image: &Reference) -> Option<Reference> {
        let whole = image.whole();
        let rest = whole.strip_prefix(&self.registry)?.strip_prefix('/')?;
        name::parse(&format!("{}/{rest}", self.prefix)).ok()
    }
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || {
            Error::invalid(format!(
                "{text:?} is not a mirror; write REGISTRY=HOST[:PORT][/PATH] with no scheme, such as \
                 ghcr.io=cache.example:5000/ghcr"
            ))
        };
        let (registry, prefix) = text.split_once('=').ok_or_else(invalid)?;
        let registry = if registry.trim() == "index.docker.io" { DOCKER_HUB } else { registry.trim() };
        let prefix = prefix.trim().trim_end_matches('/');
        if !is_registry(registry) || !starts_with_registry(prefix) {
            return Err(invalid());
        }
        Ok(Self { registry: registry.to_owned(), prefix: prefix.to_owned() })
    }
}

/// Whether an image's name could have `text` as its registry.
pub fn is_registry(text: &str) -> bool {
    !text.contains('/') && starts_with_registry(text)
}

/// An image of Docker Hub's under its name in `mirror`, which is a host with or without a port and a path.
pub fn mirrored(image: &str, mirror: &str) -> Option<String> {
    Some(Mirror::of_docker_hub(mirror).rename(&name::parse(image).ok()?)?.whole())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mirrored_registry_is_renamed() {
        assert_eq!(mirrored("ubuntu:22.04", "a.test:5000/").unwrap(), "a.test:5000/library/ubuntu:22.04");
        assert_eq!(mirrored("docker.io/team/x", "a.test/hub").unwrap(), "a.test/hub/team/x:latest");
        assert_eq!(mirrored("b.test/x", "a.test"), None);
        let mirror: Mirror = "b.test=a.test/b".parse().unwrap();
        let renamed = |image| mirror.rename(&name::parse(image).unwrap()).map(|name| name.whole());
        assert_eq!(renamed("b.test/x:1").unwrap(), "a.test/b/x:1");
        assert_eq!([renamed("b.test:5000/x"), renamed("b.testing/x"), renamed("x")], [None, None, None]);
    }

    #[test]
    fn malformed_mirrors_are_refused() {
        for text in ["", "a.test", "=a.test", "a.test=", "a.test=https://b.test", "a.test=cache", "a.test/x=b.test"] {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
