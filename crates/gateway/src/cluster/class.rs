//! The placement classes of routes, and the goal that each gives a request.

use serde_json::Value;
use sha2::{Digest, Sha256};

/// No template or image has a longer name, and the name becomes a key in the gateway's memory.
const LONGEST_SOURCE: usize = 512;

/// Which node a cluster's gateway passes a route's requests to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// Any that is alive.
    AnyNode,
    /// Likewise, but the first release did not have the route, or would do harm with it.
    AnyNewerNode,
    /// One with room for a sandbox, and best one that caches the template that the body names.
    Create,
    /// Likewise, but the body names an image or holds a Compose project.
    CreateCold,
    /// One with room to make a template, and best one that caches the image that the body names.
    Pull,
    /// One with room to make a template, of what the body describes.
    Build,
    /// Likewise, but the body is an archive, which is too long to keep.
    Import,
    /// The one that has the sandbox of the path's `{id}`, or any if none has.
    Owner,
    /// Likewise, but the request starts the sandbox if it does not run, so the node needs room.
    Resume,
    /// Like `Owner`, but a sandbox that is between two nodes is not started first.
    Delete,
    /// Like `Owner`, and the children that it does not keep are then started on others.
    Fork,
    /// The one that runs the writer of the path's `{volume}`, or else always the same one for that volume.
    Volume,
}

/// What one request needs of a node.
#[derive(Debug, PartialEq)]
pub enum Goal {
    /// Any node will do.
    Any,
    /// New work, from a template or an image if that is known.
    Start(Option<String>),
    Sandbox(String, Purpose),
    /// Any node will do, and it is best that all requests with this key go to the same.
    Alike(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// To this port.
    Traffic(u16),
    /// Starts it, if it does not run.
    Start,
    Delete,
    Other,
}

impl Class {
    /// Whether doing a request twice would leave more sandboxes than were asked for.
    pub fn makes_sandboxes(self) -> bool {
        matches!(self, Self::Create | Self::CreateCold | Self::Fork)
    }

    /// Whether the path's first parameter is a sandbox's ID.
    pub fn names_a_sandbox(self) -> bool {
        matches!(self, Self::Owner | Self::Resume | Self::Delete | Self::Fork)
    }

    /// Whether the body is read whole before a node is chosen, even if its length was not declared.
    pub(super) fn keeps_body(self) -> bool {
        matches!(self, Self::Create | Self::CreateCold | Self::Pull | Self::Build | Self::Fork)
    }

    /// Whether a node of the first release would fail the request, or drop a part of it.
    pub(super) fn needs_services(self, body: &[u8]) -> bool {
        if !self.keeps_body() {
            return matches!(self, Self::AnyNewerNode | Self::Volume);
        }
        let body = serde_json::from_slice::<Value>(body).unwrap_or_default();
        let mut allowed = body["network"]["allowOut"].as_array().into_iter().flatten().filter_map(Value::as_str);
        allowed.any(|entry| entry.starts_with("endpoint:"))
            || body["runEntrypoint"] == true
            || body["customExtensionParams"].as_object().is_some_and(|params| !params.is_empty())
            || body["compose"].is_string()
            || body["imageConfig"].is_object()
    }

    /// The node says what is wrong with a body that names nothing.
    pub(super) fn goal(self, sandbox: &str, body: &[u8], image_metadata_key: Option<&str>) -> Goal {
        let json = || serde_json::from_slice::<Value>(body).unwrap_or_default();
        let start =
            |source: Option<&str>| Goal::Start(source.filter(|name| name.len() <= LONGEST_SOURCE).map(str::to_owned));
        match self {
            Self::AnyNode | Self::AnyNewerNode | Self::Volume => Goal::Any,
            Self::Create => {
                let body = json();
                let image = image_metadata_key.and_then(|key| body["metadata"][key].as_str());
                start(image.or(body["templateID"].as_str()).or(Some("base")))
            }
            Self::CreateCold | Self::Pull | Self::Build => {
                let body = json();
                // The same project has the same images, so it is sent to the nodes that have run it.
                let project =
                    body["compose"].as_str().map(|text| format!("compose/{}", hex::encode(Sha256::digest(text))));
                start(project.as_deref().or(body["image"].as_str()))
            }
            Self::Import => Goal::Start(None),
            Self::Owner | Self::Fork => Goal::Sandbox(sandbox.to_owned(), Purpose::Other),
            Self::Resume => Goal::Sandbox(sandbox.to_owned(), Purpose::Start),
            Self::Delete => Goal::Sandbox(sandbox.to_owned(), Purpose::Delete),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_is_placed_by_what_its_body_names() {
        let too_long = format!(r#"{{"templateID": "{}"}}"#, "a".repeat(LONGEST_SOURCE + 1));
        for (class, body, source) in [
            (Class::Create, r#"{"templateID": "task"}"#, Some("task")),
            (Class::Create, r#"{"templateID": "task", "metadata": {"from": "a/b"}}"#, Some("a/b")),
            (Class::Create, r#"{"metadata": 7}"#, Some("base")),
            (Class::Create, "", Some("base")),
            (Class::Create, &too_long, None),
            (Class::CreateCold, r#"{"image": "a/b", "metadata": {"from": "c/d"}}"#, Some("a/b")),
            (Class::Pull, r#"{"image": "a/b"}"#, Some("a/b")),
            (Class::Pull, "[", None),
        ] {
            assert_eq!(class.goal("", body.as_bytes(), Some("from")), Goal::Start(source.map(str::to_owned)), "{body}");
        }
    }
}
