//! `COPY` and `ADD`, by Docker's rules. They need nothing from the image: the agent unpacks what the host has arranged.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_api::{agent::filesystem::FileType, ignore::Ignore, mode::Mode, team::Team, wildcard};
use axum::body::Body;
use serde::Serialize;
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{
    pattern::{Pattern, absolute},
    rewrite::{Picked, pack, rewrite, survey},
    selection::Selection,
    uploads::{Uploads, spool},
};
use crate::{
    error::{Error, Result},
    template::guest::{Guest, ROOT},
};

const PIECE_SIZE: usize = 256 << 10;
/// Each match in a stage holds a file open.
const MOST_MATCHES: usize = 500;

#[derive(Serialize)]
pub enum Files {
    /// By hash.
    Upload(String),
    /// The cache goes by the stage's disk, wherever in the plan it is.
    Stage(#[serde(skip)] usize),
}

#[derive(Serialize)]
pub struct Copying {
    pub files: Files,
    pub patterns: Vec<Pattern>,
    /// Whether it is a Dockerfile's step, and not an SDK's.
    pub docker: bool,
    pub exclude: Vec<String>,
    /// By name.
    pub documents: Vec<(String, String)>,
    /// Whether archives are unpacked.
    pub unpack: bool,
    pub destination: String,
    /// Whether the destination's spelling makes it a directory.
    pub into_directory: bool,
    /// Where a relative destination starts. If absent, at the home of `user`.
    pub workdir: Option<String>,
    pub user: String,
    /// If absent, what is uploaded goes to root, and what comes from a stage or an archive keeps its owner.
    pub owner: Option<String>,
    pub mode: Option<Mode>,
}

impl Copying {
    pub fn stage(&self) -> Option<usize> {
        if let Files::Stage(index) = self.files { Some(index) } else { None }
    }
}

pub enum Origin<'a> {
    Uploads(&'a Uploads, &'a Team),
    Guest(&'a Guest),
}

/// The part of a tar that is to be copied.
struct Source {
    tar: File,
    selection: Selection,
    /// The directories that `--parents` adds.
    parents: BTreeSet<PathBuf>,
    has_owners: bool,
}

impl Source {
    fn new(tar: File, selection: Selection, has_owners: bool) -> Self {
        Self { tar, selection, parents: BTreeSet::new(), has_owners }
    }
}

pub async fn copy(copying: &Copying, origin: Origin<'_>, guest: &Guest) -> Result<()> {
    let scratch = guest.scratch();
    let exclude = Arc::new(Ignore::of(&copying.exclude).map_err(Error::invalid)?);
    let (mut sources, mut files, mut has_directory) = (Vec::new(), copying.documents.len(), false);
    for pattern in &copying.patterns {
        let mut matched = false;
        for (tar, within) in fetch(copying, pattern, &origin).await? {
            let mut source = Source::new(tar, Selection::new(within, exclude.clone()), copying.stage().is_some());
            let (tar, selection) = (source.tar.try_clone()?, source.selection.clone());
            let scratch = copying.unpack.then(|| scratch.clone());
            let found =
                spawn_blocking(move || survey(&tar, &selection, scratch.as_deref())).await?.map_err(unreadable)?;
            matched |= !found.is_empty();
            let mut archives = Vec::new();
            for (path, picked) in found.into_iter().filter(|(_, picked)| !matches!(picked, Picked::Excluded)) {
                has_directory |= !matches!(picked, Picked::File);
                files += 1;
                source.parents.extend(source.selection.parents(&path).map(Path::to_owned));
                if let Picked::Archive(tar) = picked {
                    source.selection.skipped.insert(path);
                    archives.push(Source::new(tar, Selection::new(Pattern::default(), Arc::default()), true));
                }
            }
            sources.extend([source].into_iter().chain(archives));
        }
        // The top exists even if nothing is in it.
        has_directory |= pattern.names.is_empty();
        if !(matched || pattern.names.is_empty() || copying.docker && pattern.has_wildcard()) {
            return Err(Error::invalid(format!("nothing matches {pattern}; check the path, and what is ignored")));
        }
    }
    if !copying.documents.is_empty() {
        let mut tar = tempfile::tempfile_in(&scratch)?;
        tar.write_all(&pack(copying.documents.iter().map(|(name, text)| (name.as_str(), 0o644, text.as_bytes())))?)?;
        sources.push(Source::new(tar, Selection::new(Pattern::new("*"), Arc::default()), false));
    }

    if files == 0 && !has_directory {
        return Ok(());
    }
    let base = match &copying.workdir {
        Some(workdir) => workdir.clone(),
        None if copying.destination.starts_with('/') => "/".to_owned(),
        None => guest.stat("~", &copying.user).await?.map_or("/".to_owned(), |home| home.path),
    };
    let destination = absolute(&base, &copying.destination);
    let is_directory = guest.stat(&destination, ROOT).await?.is_some_and(|entry| entry.kind == FileType::Directory);
    let (directory, name) = match destination.rsplit_once('/') {
        Some((parent, name)) if files == 1 && !(has_directory || is_directory || copying.into_directory) => {
            (format!("{parent}/"), Some(PathBuf::from(name)))
        }
        _ => (destination, None),
    };
    for Source { tar, mut selection, parents, has_owners } in sources {
        let owner = copying.owner.as_deref().or((!has_owners).then_some(ROOT));
        // Parents that the destination has already stay as they are.
        if !parents.is_empty() {
            let selection = selection.clone();
            let place = move |path: &Path, _| parents.contains(path).then(|| selection.below_pivot(path));
            send(tar.try_clone()?, place, copying.mode.clone(), |body| guest.unpack_missing(&directory, owner, body))
                .await?;
        }
        selection.name.clone_from(&name);
        // Docker makes the destination before it copies, so that gets nothing from a directory that is copied into it.
        let is_made_first = copying.docker;
        let place = move |path: &Path, is_directory| {
            selection.place(path, is_directory).filter(|place| !(is_made_first && place == Path::new(".")))
        };
        send(tar, place, copying.mode.clone(), |body| guest.unpack(&directory, owner, body)).await?;
    }
    Ok(())
}

/// Rewrites a tar while a guest unpacks it.
async fn send<F: Future<Output = Result<()>>>(
    tar: File,
    place: impl Fn(&Path, bool) -> Option<PathBuf> + Send + 'static,
    mode: Option<Mode>,
    unpack: impl FnOnce(Body) -> F,
) -> Result<()> {
    let (reader, writer) = tokio::io::duplex(PIECE_SIZE);
    let writer = BufWriter::with_capacity(PIECE_SIZE, SyncIoBridge::new(writer));
    let written = spawn_blocking(move || rewrite(&tar, place, mode.as_ref(), writer));
    let unpacked = unpack(Body::from_stream(ReaderStream::with_capacity(reader, PIECE_SIZE))).await;
    match written.await? {
        // The guest stopped reading, and says why.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe && unpacked.is_err() => unpacked,
        written => written.map_err(unreadable).and(unpacked),
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::invalid(format!("cannot read the files to copy: {error}"))
}

/// The tars in which to look for `pattern`, each with the form that the pattern has there.
async fn fetch(copying: &Copying, pattern: &Pattern, origin: &Origin<'_>) -> Result<Vec<(File, Pattern)>> {
    let mut sources = Vec::new();
    match (origin, &copying.files) {
        (Origin::Uploads(uploads, team), Files::Upload(hash)) => {
            let missing = || Error::invalid("its files were not uploaded, or have expired; build it again");
            sources.push((uploads.fetch(&Uploads::name(team, hash)?).await?.ok_or_else(missing)?, pattern.clone()));
        }
        (Origin::Guest(donor), _) if pattern.pivot.is_some() => {
            let stem = pattern.names.iter().map(String::as_str).take_while(|name| !wildcard::is_wildcard(name));
            let stem = format!("./{}", Vec::from_iter(stem).join("/"));
            let path = absolute("/", &stem);
            if donor.stat(&path, ROOT).await?.is_some() {
                sources.push((download(donor, &path, Some(&stem)).await?, pattern.clone()));
            }
        }
        (Origin::Guest(donor), _) => {
            for path in find(donor, pattern).await? {
                sources.push((download(donor, &path, None).await?, Pattern::new(if path == "/" { "." } else { "*" })));
            }
        }
        (Origin::Uploads(..), Files::Stage(_)) => {}
    }
    Ok(sources)
}

async fn download(donor: &Guest, path: &str, name: Option<&str>) -> Result<File> {
    spool(donor.pack(path, name).await?, tempfile::tempfile_in(donor.scratch())?).await
}

/// The paths in a guest that `pattern` picks.
async fn find(guest: &Guest, pattern: &Pattern) -> Result<Vec<String>> {
    let mut found = vec![("/".to_owned(), FileType::Directory)];
    for wanted in &pattern.names {
        let mut entries = Vec::new();
        for (directory, _) in found.iter().filter(|(_, kind)| *kind == FileType::Directory) {
            match wildcard::is_wildcard(wanted) {
                true => entries.extend(guest.list(directory).await?),
                false => entries.extend(guest.stat(&absolute(directory, wanted), ROOT).await?),
            }
            // A link that dangles has nothing to copy.
            entries.retain(|entry| entry.kind != FileType::Symlink && wildcard::fits(wanted, entry.name.as_ref()));
            if entries.len() > MOST_MATCHES {
                return Err(Error::invalid(format!("over {MOST_MATCHES} files match {pattern}; copy their directory")));
            }
        }
        found = entries.into_iter().map(|entry| (entry.path, entry.kind)).collect();
    }
    Ok(found.into_iter().map(|(path, _)| path).collect())
}
