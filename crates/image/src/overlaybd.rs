//! Recognising and describing overlaybd images, whose layers hold the blocks of a disk instead of files.

use serde_json::{Value, json};

use crate::Error;
use crate::manifest::Descriptor;

const PREFIX: &str = "containerd.io/snapshot/overlaybd/";
const VERSION: &str = "0.1.0";
const FILESYSTEM: &str = "ext4";

/// A layer that can be read by range from its registry, as it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OverlaybdLayer {
    /// The host to dial and the path under `/v2/`, such as `index.docker.io/library/python`.
    pub repository: String,
    /// `sha256:` and 64 hexadecimal digits.
    pub digest: String,
    /// The length of the blob, with its wrapper.
    pub size: u64,
}

fn annotation<'a>(layer: &'a Descriptor, name: &str) -> Option<&'a str> {
    layer.annotation(&format!("{PREFIX}{name}"))
}

/// Whether the layer is a list of what to prefetch, which is no part of the disk.
pub fn is_trace(layer: &Descriptor) -> bool {
    annotation(layer, "acceleration-layer") == Some("yes")
}

/// Whether these are overlaybd layers. Refuses those that are, but cannot be stacked into an ext4 disk.
pub fn recognise(layers: &[Descriptor]) -> Result<bool, Error> {
    let refuse = |cause: &str| Err(Error::invalid(format!("{cause}; use the OCI image that it was made from")));
    let mut count = 0;
    for layer in layers {
        let is_turbo =
            ["turbo-oci/target-digest", "fastoci/target-digest"].iter().any(|it| annotation(layer, it).is_some())
                || annotation(layer, "version").is_some_and(|it| it.contains("turbo") || it.contains("fastoci"));
        if is_turbo {
            return refuse("this is a turboOCI image, which is not supported");
        }
        let stated = annotation(layer, "blob-digest");
        if stated.is_some_and(|digest| digest != layer.digest) {
            return refuse("an overlaybd layer has been recompressed, or stands for another blob");
        }
        let is_typed = layer.media_type.split(['.', '/', '+']).any(|word| matches!(word, "overlaybd" | "zfile"));
        count += usize::from(stated.is_some() || is_typed);
    }
    let Some(top) = layers.last().filter(|_| count > 0) else { return Ok(false) };
    if count < layers.len() {
        return refuse("the image mixes overlaybd layers with ordinary ones");
    }
    match annotation(top, "blob-fs-type").filter(|name| !["", FILESYSTEM].contains(name)) {
        Some(other) => refuse(&format!("the overlaybd image's filesystem is {other:?}, and only ext4 is supported")),
        None => Ok(true),
    }
}

/// A manifest's entry for a wrapped layer.
pub fn describe(digest: &str, size: u64) -> Value {
    let annotations =
        [("blob-digest", digest), ("blob-size", &size.to_string()), ("blob-fs-type", FILESYSTEM), ("version", VERSION)];
    let annotations = Value::from_iter(annotations.map(|(name, value)| (format!("{PREFIX}{name}"), value)));
    json!({"mediaType": "application/vnd.oci.image.layer.v1.tar", "digest": digest, "size": size, "annotations": annotations})
}
