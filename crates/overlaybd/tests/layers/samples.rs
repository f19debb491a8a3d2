//! Layers that other implementations wrote, from `shared/overlaybd/samples` beside the checkout.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_overlaybd::{Layer, Stack, zfile};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::{compressed, open, open_file, read_stack};

fn samples() -> Option<(PathBuf, Value)> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/overlaybd/samples");
    let Ok(expected) = fs::read(directory.join("expected.json")) else {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs the samples in {}", directory.display());
        eprintln!("skipped: there are no samples in {}", directory.display());
        return None;
    };
    Some((directory, serde_json::from_slice(&expected).unwrap()))
}

#[test]
fn every_case_has_its_digest() {
    let Some((directory, expected)) = samples() else { return };
    let path = |name: &Value| directory.join(name.as_str().unwrap());
    let cases = expected["cases"].as_array().unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let mut layers: Vec<_> = case["layers"].as_array().unwrap().iter().map(|name| open_file(&path(name))).collect();
        if let Some(upper) = case.get("upper") {
            layers.push(Arc::new(Layer::open_unsealed(&path(&upper["data"]), &path(&upper["index"])).unwrap()));
        }
        let disk = read_stack(&layers);
        assert_eq!(case["virtual_size"], disk.len(), "{}", case["name"]);
        assert_eq!(case["sha256"], hex::encode(Sha256::digest(&disk)), "{}", case["name"]);
    }
}

#[test]
fn the_stock_base_layer_has_its_digest() {
    let Some((directory, expected)) = samples() else { return };
    let case = expected["shipped"].as_array().unwrap().iter().find(|case| case["name"] == "stock-ext4-base").unwrap();
    let file = File::open(directory.join(case["file"].as_str().unwrap())).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
    let mut layer = Vec::new();
    archive.entries().unwrap().next().unwrap().unwrap().read_to_end(&mut layer).unwrap();
    assert_eq!(case["layer_sha256"], hex::encode(Sha256::digest(&layer)));

    let stack = Stack::new(vec![open(layer)]).unwrap();
    assert_eq!(case["virtual_size"], stack.size());
    let mut blocks: Vec<u64> = stack.data_ranges().flat_map(|r| r.start / 4096..r.end.div_ceil(4096)).collect();
    blocks.dedup();
    let mut digest = Sha256::new();
    let mut block = [0; 4096];
    for offset in blocks.into_iter().map(|number| number * 4096) {
        stack.read_at(&mut block, offset).unwrap();
        if block != [0; 4096] {
            digest.update(offset.to_le_bytes());
            digest.update(block);
        }
    }
    assert_eq!(case["nonzero_blocks_sha256"], hex::encode(digest.finalize()));
}

#[test]
fn our_zfile_header_equals_the_reference_writers() {
    let Some((directory, _)) = samples() else { return };
    let ours = compressed(&fs::read(directory.join("single.lsmt")).unwrap(), zfile::Options::default());
    assert_eq!(ours[..512], fs::read(directory.join("single.lz4-crc-trailer.zfile")).unwrap()[..512]);
}
