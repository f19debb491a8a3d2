//! The name of the template that a listed image becomes, by which the image's own name finds it again.

use twox_hash::XxHash3_128;

pub const LONGEST_NAME: usize = 128;
/// Takes the place of the `:` and `@` that a template's name cannot have.
const SEPARATOR: &str = "--";

/// Each tag gets a template of its own, since datasets keep unrelated tasks as the tags of one repository.
pub fn template_name_of(image: &str) -> String {
    let mut name = image.replace([':', '@'], SEPARATOR).to_ascii_lowercase();
    // Where two images could have come to the same name, a hash tells them apart.
    let is_reversible = name.replace(SEPARATOR, ":") == image.replace('@', ":");
    if !is_reversible || name.len() > LONGEST_NAME {
        let hash = format!("-{:016x}", XxHash3_128::oneshot(image.as_bytes()) as u64);
        name.truncate(name.floor_char_boundary(LONGEST_NAME - hash.len()));
        name += &hash;
    }
    name
}

/// Whether two images' repositories end in the same name. The rest of a name may be left out, or be a mirror's.
pub fn are_alike(one: &str, other: &str) -> bool {
    fn repository(image: &str) -> Option<&str> {
        image.rsplit('/').next()?.split([':', '@']).next()
    }
    repository(one) == repository(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_readable_and_apart() {
        assert_eq!(template_name_of("ghcr.io/team/task"), "ghcr.io/team/task");
        assert_eq!(template_name_of("python:3.13"), "python--3.13");
        assert_eq!(template_name_of("10.0.0.1:5000/a@sha256:00"), "10.0.0.1--5000/a--sha256--00");
        let long = "a".repeat(200);
        let images = ["a:b", "a:B", "a--b", "a-:b", "a:-b", &format!("{long}:1"), &format!("{long}:2")];
        let names = std::collections::BTreeSet::from(images.map(template_name_of));
        assert_eq!(names.len(), images.len());
        assert!(names.iter().all(|name| name.len() <= LONGEST_NAME));
    }
}
