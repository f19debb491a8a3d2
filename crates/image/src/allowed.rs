//! The registries that an operator lets clients name, and the one that stands in for Docker Hub.

use crate::{Error, registry::parse_reference};

/// Registries, or paths within them. With none, all are allowed.
#[derive(Debug, Clone, Default)]
pub struct AllowedRegistries(pub Vec<String>);

impl AllowedRegistries {
    pub fn check(&self, image: &str) -> Result<(), Error> {
        let reference = parse_reference(image)?;
        let name = format!("{}/{}/", reference.registry(), reference.repository());
        if self.0.is_empty()
            || self.0.iter().any(|prefix| name.starts_with(&format!("{}/", prefix.trim_end_matches('/'))))
        {
            return Ok(());
        }
        let (name, allowed) = (name.trim_end_matches('/'), self.0.join(", "));
        Err(Error::invalid(format!("this server does not use {name}; its allow_registries setting has {allowed}")))
    }
}

/// An image of Docker Hub's under its name in `mirror`, which is a host with or without a port and a path.
pub fn mirrored(image: &str, mirror: &str) -> Option<String> {
    let whole = parse_reference(image).ok()?.whole();
    Some(format!("{}/{}", mirror.trim_end_matches('/'), whole.strip_prefix("docker.io/")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_docker_hub_is_mirrored() {
        assert_eq!(mirrored("ubuntu:22.04", "a.test:5000/").unwrap(), "a.test:5000/library/ubuntu:22.04");
        assert_eq!(mirrored("docker.io/team/x", "a.test/hub").unwrap(), "a.test/hub/team/x:latest");
        assert_eq!(mirrored("b.test/x", "a.test"), None);
    }

    #[test]
    fn prefixes_match_whole_parts_of_the_full_name() {
        let allowed = AllowedRegistries(["docker.io/library", "a.test:5000/", "b.test/team"].map(str::to_owned).into());
        for image in ["ubuntu:22.04", "docker.io/library/python", "a.test:5000/x/y", "b.test/team", "b.test/team/x"] {
            assert!(allowed.check(image).is_ok(), "{image}");
        }
        for image in
            ["someone/ubuntu", "a.test:50001/x", "a.test/x", "b.test/teams", "b.test.c.test/team", "b.test/team/../x"]
        {
            assert!(allowed.check(image).is_err(), "{image}");
        }
    }
}
