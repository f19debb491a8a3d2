//! Wires together the parts of a node that make templates.

use std::sync::Arc;

use super::{
    host::{Host, block_paths},
    parts::{Base, Guests, Making, Storage},
};
use crate::{
    config::{Config, Tuning},
    template::{
        Builder, Builds, Finder, Images, ListPuller, Origins, Projects, Pusher, StartCounts, Sweeper, Templates,
        Uploads, Workshop,
    },
};

pub(super) async fn wire_making(
    base: &Base,
    storage: &Storage,
    guests: &Guests,
    config: &Config,
    tuning: &Tuning,
) -> Making {
    let Base { host: Host { home, block, .. }, catalog, lease, background, quotas, .. } = base;
    let blobs = &storage.blobs;
    let Tuning { warm_after, run_entrypoint, snapshot_retention, .. } = *tuning;
    let tuning = &tuning.registries;
    let settings = tuning.client_settings();
    if !config.stopping
        && let Err(error) = block_paths(home).set_registry_settings(&settings)
    {
        tracing::error!("layers that are read from registries may not get the settings for them: {error}");
    }
    let client = aenv_registry::Client::new(settings);
    let allowed = config.registries.clone();
    let finder =
        Finder::new(client.clone(), catalog.clone(), &home.secrets(), allowed, config.mirror.as_deref(), tuning);
    let images = Arc::new(Images::new(
        finder,
        catalog.clone(),
        blobs.clone(),
        block.clone(),
        guests.allocator.clone(),
        block_paths(home),
        config.program.clone(),
    ));
    let workshop =
        Arc::new(Workshop::new(guests.runner.clone(), blobs.clone(), home.local(), warm_after, run_entrypoint));
    let templates = Arc::new(Templates::new(
        catalog.clone(),
        blobs.clone(),
        guests.pool.clone(),
        guests.runner.clone(),
        lease.clone(),
        background.clone(),
    ));
    let origins = Arc::new(Origins::new(
        images.clone(),
        workshop.clone(),
        templates.clone(),
        background.clone(),
        config.agent,
        tuning.image_wait,
    ));
    let uploads =
        Uploads::open(home.root().join("uploads"), lease.secret().map(|secret| (storage.store.clone(), secret)));
    let builder = Builder::new(images.clone(), workshop.clone(), templates.clone(), uploads);
    let builds =
        Builds::open(catalog.clone(), builder, templates.clone(), background.clone(), config.build_limits).await;
    let builds = Arc::new(builds);
    let projects =
        Projects::new(builds.clone(), images.clone(), workshop.clone(), templates.clone(), background.clone());
    let pusher = Pusher::new(
        config.registries.clone(),
        client,
        blobs.clone(),
        block.clone(),
        guests.runner.clone(),
        guests.admission.clone(),
        home.local(),
    );
    let lists = Arc::new(ListPuller {
        catalog: catalog.clone(),
        lease: lease.clone(),
        images: images.clone(),
        workshop: workshop.clone(),
        templates: templates.clone(),
        quotas: quotas.clone(),
        concurrency: tuning.pull_concurrency,
        queued: Default::default(),
    });
    let starts = Arc::new(StartCounts::new(catalog.clone(), tuning.image_retention));
    let sweeper = Arc::new(Sweeper {
        catalog: catalog.clone(),
        builds: builds.clone(),
        templates: templates.clone(),
        background: background.clone(),
        image_retention: tuning.image_retention,
        snapshot_retention,
    });
    Making {
        images,
        workshop,
        templates,
        origins,
        builds,
        projects: Arc::new(projects),
        pusher,
        lists,
        starts,
        sweeper,
    }
}
