//! The registries that an operator lets clients name.

use crate::Error;
use crate::name::{self, Reference};

/// Registries, or paths within them. With none, all are allowed.
#[derive(Debug, Clone, Default)]
pub struct AllowedRegistries(pub Vec<String>);

impl AllowedRegistries {
    pub fn check(&self, image: &str) -> Result<(), Error> {
        self.select(vec![name::parse(image)?]).map(drop)
    }

    /// Those of the images that are allowed. It is an error if none is.
    pub(crate) fn select(&self, images: Vec<Reference>) -> Result<Vec<Reference>, Error> {
        let is_allowed = |image: &Reference| self.0.is_empty() || self.0.iter().any(|it| name::is_under(image, it));
        let (selected, refused): (Vec<_>, Vec<_>) = images.into_iter().partition(is_allowed);
        if !selected.is_empty() {
            return Ok(selected);
        }
        let names = refused.iter().map(|image| format!("{}/{}", image.registry(), image.repository()));
        let names = Vec::from_iter(names).join(" or ");
        let allowed = self.0.join(", ");
        Err(Error::invalid(format!("this server does not use {names}; its allow_registries setting has {allowed}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
