//! The routes for many images: pulling lists, and listing, labelling and sizing what has come of them.

use std::time::Duration;

use aenv_api::dataset::{Kind, LabelChanges, Labels, ListPull, ListedTemplate, PullStatus, Selection, StoreUse};
use aenv_catalog::{Build, Catalog, StartedImage, Template, TemplateFilter};
use aenv_node::Node;
use axum::{Json, extract::State, response::NoContent};
use http::StatusCode;
use jiff::Timestamp;

use super::{
    call::Own,
    reply::Page,
    templates::{describe, with_starts},
};
use crate::{
    error::{Error, Result},
    extract::{Body, LONGEST_PAGE, Path, Query, paging},
};

fn filter(selection: &Selection) -> TemplateFilter {
    let ago = |seconds| Timestamp::now().checked_sub(Duration::from_secs(seconds)).unwrap_or(Timestamp::UNIX_EPOCH);
    let mut filter = TemplateFilter::default();
    filter.name = selection.name.clone();
    filter.prefix = selection.prefix.clone();
    filter.labels =
        form_urlencoded::parse(selection.labels.as_deref().unwrap_or_default().as_bytes()).into_owned().collect();
    filter.made_before = selection.older_than.map(ago);
    filter.unused_since = selection.unused_for.map(ago);
    filter.is_public = selection.public.unwrap_or(false);
    filter
}

pub async fn templates(Own(catalog): Own<Catalog>, Query(query): Query<Selection>) -> Result<Page<ListedTemplate>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let found = catalog.templates_with(&filter(&query), after, limit).await?;
    Ok(Page(describe_all(&catalog, found.items).await?, found.next))
}

/// E2B's clients read this list once and follow no token, so it is paged only for a client that asks for a page.
pub async fn all_templates(Own(catalog): Own<Catalog>, Query(query): Query<Selection>) -> Result<Page<ListedTemplate>> {
    if query.limit.is_some() || query.next_token.is_some() {
        return templates(Own(catalog), Query(query)).await;
    }
    let filter = filter(&query);
    let mut all = Vec::new();
    let mut after = None;
    loop {
        let found = catalog.templates_with(&filter, after, LONGEST_PAGE).await?;
        all.extend(describe_all(&catalog, found.items).await?);
        after = found.next;
        if after.is_none() {
            return Ok(Page(all, None));
        }
    }
}

async fn describe_all(catalog: &Catalog, templates: Vec<Template>) -> Result<Vec<ListedTemplate>> {
    let ids = Vec::from_iter(templates.iter().map(|template| template.id.as_str()));
    let (mut labels, starts, sizes, published) = tokio::try_join!(
        catalog.labels(&ids),
        catalog.starts(&ids),
        catalog.template_sizes(&ids),
        catalog.published(&ids)
    )?;
    let list = |template: Template| {
        let id = template.id.clone();
        let (labels, size) = (labels.remove(&id).unwrap_or_default(), sizes.get(&id).copied().unwrap_or_default());
        let mut template = with_starts(describe(template), starts.get(&id));
        template.public = published.contains(&id);
        ListedTemplate::new(template, Kind::Template, labels, size)
    };
    Ok(templates.into_iter().map(list).collect())
}

pub async fn images(Own(catalog): Own<Catalog>, Query(query): Query<Selection>) -> Result<Page<ListedTemplate>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let found = catalog.started_images(&filter(&query), after, limit).await?;
    let snapshots = Vec::from_iter(found.items.iter().map(|image| image.snapshot.id.to_string()));
    let sizes = catalog.snapshot_sizes(&Vec::from_iter(snapshots.iter().map(String::as_str))).await?;
    let list = |StartedImage { id, name, snapshot, created_at, starts, expires_at, .. }| {
        let size = sizes.get(&snapshot.id.to_string()).copied().unwrap_or_default();
        let build = Build { snapshot, template: None, sandbox_id: None, created_at };
        let template = describe(Template { id, name, created_at, tags: Vec::new(), build_count: 1, build });
        let mut listed = ListedTemplate::new(with_starts(template, Some(&starts)), Kind::Image, Labels::new(), size);
        listed.expires_at = expires_at;
        listed
    };
    Ok(Page(found.items.into_iter().map(list).collect(), found.next))
}

pub async fn change_labels(
    Own(node): Own<Node>,
    Path(name): Path<String>,
    Body(changes): Body<LabelChanges>,
) -> Result<Json<Labels>> {
    Ok(Json(node.change_labels(&name, &changes.labels).await?))
}

pub async fn pull(
    Own(node): Own<Node>,
    Path(id): Path<String>,
    Body(request): Body<ListPull>,
) -> Result<Json<PullStatus>> {
    node.pull_list(&id, request).await?;
    pull_status(Own(node.catalog().clone()), Path(id)).await
}

pub async fn pull_status(Own(catalog): Own<Catalog>, Path(id): Path<String>) -> Result<Json<PullStatus>> {
    catalog.pull_status(&id).await?.map(Json).ok_or_else(|| no_pull(&id))
}

pub async fn cancel_pull(Own(catalog): Own<Catalog>, Path(id): Path<String>) -> Result<NoContent> {
    if catalog.delete_pull(&id).await? { Ok(NoContent) } else { Err(no_pull(&id)) }
}

fn no_pull(id: &str) -> Error {
    Error::new(
        StatusCode::NOT_FOUND,
        format!("pull {id} was not found; it was cancelled or has expired, so send it again"),
    )
}

pub async fn store_use(State(catalog): State<Catalog>) -> Result<Json<Vec<StoreUse>>> {
    Ok(Json(catalog.store_use().await?))
}
