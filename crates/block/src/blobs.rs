//! Finding blobs: in `local/`, or else where the node has said that they are.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::{Arc, Weak},
    thread,
};

use aenv_api::template::RegistryCredentials;
use aenv_overlaybd::{FileSource, Layer, ReadAt};
use aenv_store::{Headroom, LocalBlobs, Location, RemoteBlob};
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Error, ErrorKind, Paths, pool::Pool, storage::Configuration, write_record};

/// The most layers of one stack that are being opened at once.
const PARALLEL_OPENS: usize = 64;
/// The largest blob that may be read over the control socket.
const LARGEST_READ: u64 = 64 << 20;

pub struct Blobs {
    pub local: LocalBlobs,
    pub headroom: Headroom,
    pub configuration: Configuration,
    /// A file for each located blob. They are the only table, so a new worker has nothing to load.
    locations: PathBuf,
    /// Held while such a file changes.
    locating: Mutex<()>,
    open_layers: Mutex<HashMap<Uuid, Weak<Layer>>>,
    fetchers: Arc<Pool>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    location: Location,
    credentials: Option<RegistryCredentials>,
}

/// A stack's layers, bottom first, of which the remote ones may not be open yet.
pub struct Sources {
    blobs: Arc<Blobs>,
    layers: Vec<Source>,
}

enum Source {
    Open(Arc<Layer>),
    Remote(Uuid, Place),
}

enum Found {
    Local(FileSource),
    Remote(Place),
}

impl Blobs {
    pub fn recover(paths: &Paths) -> Result<Self> {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(paths.locations())?;
        let (local, configuration) = (LocalBlobs::open(&paths.local)?, Configuration::recover(paths)?);
        let (locating, open_layers, fetchers) = Default::default();
        let headroom = Headroom::of(&paths.local);
        Ok(Self { local, headroom, configuration, locations: paths.locations(), locating, open_layers, fetchers })
    }

    pub fn locate(&self, blobs: Vec<(Uuid, Location, Option<RegistryCredentials>)>) -> Result<()> {
        for (blob, location, credentials) in blobs {
            let (path, place) = (self.locations.join(blob.to_string()), Place { location, credentials });
            if std::fs::read(&path).ok() != Some(serde_json::to_vec(&place)?) {
                let _locating = self.locating.lock();
                write_record(&path, &place)?;
            }
        }
        Ok(())
    }

    pub fn forget(&self, blob: Uuid) -> io::Result<()> {
        if_found(fs_err::remove_file(self.locations.join(blob.to_string()))).map(drop)
    }

    pub fn place(&self, blob: Uuid) -> Result<Option<Place>> {
        let record =
            if_found(std::fs::read(self.locations.join(blob.to_string()))).context("cannot read its location")?;
        Ok(record.map(|record| serde_json::from_slice(&record)).transpose()?)
    }

    fn find(&self, blob: Uuid, forgotten: &BTreeMap<Uuid, Place>) -> Result<Found> {
        if let Some(file) = if_found(FileSource::open(&self.local.path(blob)))? {
            return Ok(Found::Local(file));
        }
        let place = self.place(blob)?.or_else(|| forgotten.get(&blob).cloned());
        let missing = || Error::new(ErrorKind::Damaged, "it is neither on this host nor known to be stored");
        Ok(Found::Remote(place.ok_or_else(missing)?))
    }

    /// Opens those of `layers` that need no network. `forgotten` has further places to look.
    pub fn resolve(self: &Arc<Self>, layers: &[Uuid], forgotten: &BTreeMap<Uuid, Place>) -> Result<Sources> {
        let source = |id| {
            if let Some(layer) = self.open_layers.lock().get(&id).and_then(Weak::upgrade) {
                return Ok(Source::Open(layer));
            }
            anyhow::Ok(match self.find(id, forgotten)? {
                Found::Local(file) => Source::Open(self.share(id, Layer::open(Arc::new(file))?)),
                Found::Remote(place) => Source::Remote(id, place),
            })
        };
        let layers = layers.iter().map(|&id| source(id).with_context(|| format!("layer {id}")));
        Ok(Sources { layers: layers.collect::<Result<_>>()?, blobs: self.clone() })
    }

    /// Returns the one copy of a layer's index, which is another if that was opened meanwhile.
    fn share(&self, id: Uuid, layer: Layer) -> Arc<Layer> {
        let mut open = self.open_layers.lock();
        // The entries of closed layers go only when the table is full, and it is then left at most half full.
        if open.len() == open.capacity() {
            open.retain(|_, layer| layer.strong_count() > 0);
            let remaining = open.len();
            open.reserve(remaining);
        }
        let layer = open.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(layer));
        open.insert(id, Arc::downgrade(&layer));
        layer
    }

    fn open_remote(&self, place: &Place) -> io::Result<Arc<RemoteBlob>> {
        self.configuration.remote()?.open(&place.location, place.credentials.clone())
    }

    pub fn upload(&self, blob: Uuid) -> Result<Location> {
        Ok(self.configuration.runtime.block_on(self.configuration.remote()?.upload(&self.local.path(blob)))?)
    }

    pub fn read(&self, blob: Uuid) -> Result<Vec<u8>> {
        let read = || {
            let source: Arc<dyn ReadAt> = match self.find(blob, &BTreeMap::new())? {
                Found::Local(file) => Arc::new(file),
                Found::Remote(place) => self.open_remote(&place)?,
            };
            ensure!(source.size() <= LARGEST_READ, "its {} bytes are too many to read at once", source.size());
            let mut bytes = vec![0; source.size() as usize];
            source.read_exact_at(&mut bytes, 0)?;
            Ok(bytes)
        };
        read().with_context(|| format!("blob {blob}"))
    }

    pub fn fetch(self: &Arc<Self>, blobs: &[Uuid]) -> Result<()> {
        for &blob in blobs {
            if let Found::Remote(place) = self.find(blob, &BTreeMap::new()).with_context(|| format!("blob {blob}"))? {
                let this = self.clone();
                // If this fails, whoever needs the blob finds out why.
                self.fetchers.run(0, move || {
                    this.open_remote(&place).iter().for_each(|blob| blob.prefetch(std::iter::once(0..blob.size())));
                });
            }
        }
        Ok(())
    }
}

impl Sources {
    pub fn need_network(&self) -> bool {
        self.layers.iter().any(|source| matches!(source, Source::Remote(..)))
    }

    /// Opens the remote layers side by side.
    pub fn open(&self) -> io::Result<Vec<Arc<Layer>>> {
        let open = |source: &Source| match source {
            Source::Open(layer) => io::Result::Ok(layer.clone()),
            Source::Remote(id, place) => {
                let layer = self.blobs.open_remote(place).and_then(|blob| Ok(Layer::open(blob)?));
                let layer = layer.map_err(|error| Error::of_io(&error).within(format_args!("layer {id}")))?;
                Ok(self.blobs.share(*id, layer))
            }
        };
        let mut layers = Vec::with_capacity(self.layers.len());
        for batch in self.layers.chunks(PARALLEL_OPENS) {
            thread::scope(|scope| {
                let threads = Vec::from_iter(batch.iter().map(|source| match source {
                    Source::Open(_) => None,
                    Source::Remote(..) => thread::Builder::new().spawn_scoped(scope, || open(source)).ok(),
                }));
                for (source, thread) in batch.iter().zip(threads) {
                    layers.push(match thread {
                        Some(thread) => thread.join().map_err(|_| io::Error::other("opening a layer panicked"))??,
                        None => open(source)?,
                    });
                }
                io::Result::Ok(())
            })?;
        }
        Ok(layers)
    }
}

pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
