//! The names of images.

pub use oci_spec::distribution::Reference;

use crate::Error;

pub const DOCKER_HUB: &str = "docker.io";

pub fn parse(text: &str) -> Result<Reference, Error> {
    text.parse().map_err(|error| {
        Error::invalid(format!(
            "{text:?} is not an image name ({error}); write it in lower case as [registry/]name[:tag][@digest]"
        ))
    })
}

/// The host in an image's name, or `docker.io` if it has none.
pub fn registry_of(image: &str) -> Result<String, Error> {
    Ok(parse(image)?.registry().to_owned())
}

/// Whether the name begins with a host, by Docker's rule. Any other is a short name.
pub fn has_registry(name: &str) -> bool {
    name.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':']) || host == "localhost")
}

/// A first part that does not look like a host would be taken for a user of Docker Hub.
pub fn starts_with_registry(prefix: &str) -> bool {
    parse(&format!("{prefix}/a/b")).is_ok_and(|name| Some(name.registry()) == prefix.split('/').next())
}

/// Whether `prefix` is the image's registry, alone or with whole parts of its path.
pub fn is_under(image: &Reference, prefix: &str) -> bool {
    format!("{}/{}/", image.registry(), image.repository()).starts_with(&format!("{}/", prefix.trim_end_matches('/')))
}

/// Whether a login for one of these images is also for the other.
pub fn have_same_registry(one: &str, other: &str) -> bool {
    matches!((parse(one), parse(other)), (Ok(one), Ok(other)) if one.registry() == other.registry())
}

/// The last part of the repository, with the tag unless that is `latest`.
pub fn short(reference: &Reference) -> String {
    let name = reference.repository().rsplit('/').next().unwrap_or_default();
    match reference.tag() {
        None | Some("latest") => name.to_owned(),
        Some(tag) => format!("{name}:{tag}"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_expand_as_in_docker() {
        for (given, whole, short) in [
            ("python", "docker.io/library/python:latest", "python"),
            ("python:3.12-slim", "docker.io/library/python:3.12-slim", "python:3.12-slim"),
            ("someone/tool", "docker.io/someone/tool:latest", "tool"),
            ("localhost:5000/a/b/c:1", "localhost:5000/a/b/c:1", "c:1"),
        ] {
            let reference = super::parse(given).unwrap();
            assert_eq!((reference.whole().as_str(), super::short(&reference).as_str()), (whole, short));
        }
        for bad in ["", "Python", "a b", "https://example.test/a", "a/../b", "a:1?x", "a@sha256:12"] {
            assert_eq!(super::parse(bad).unwrap_err().kind(), crate::ErrorKind::InvalidInput, "{bad}");
        }
    }
}
