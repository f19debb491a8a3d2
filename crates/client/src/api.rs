//! A method for each route of the API.

use std::time::Duration;

use aenv_api::{
    API_KEY_HEADER, NEXT_TOKEN_HEADER,
    activity::Activity,
    image::{StartedSandbox, WithEntrypoint},
    key::{CreatedKey, Key, NewKey},
    node::{NodeInfo, NodeUsage},
    observation::{EndedSandbox, LogEntry},
    sandbox::{
        Connect, Fork, ForkResult, ListQuery, NewSandbox, Pause, Refresh, Rollback, Sandbox, SandboxInfo, SetTimeout,
    },
    template::{ListedSnapshot, NewSnapshot, NewTemplate, Pull, Snapshot, TakenSnapshot, Template, TemplateQuery},
};
use reqwest::{Body, Method, RequestBuilder, Response, header::CONTENT_TYPE};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Agent, PullEvents, Result,
    endpoint::{Endpoint, decode, secret, send},
};

/// How long a read may take. Only a server in trouble comes near it.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a change may take, such as saving a large guest's memory to a slow disk.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(900);

/// The query of a list that has no type of its own for it.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PageQuery {
    metadata: Option<String>,
    limit: Option<u32>,
    pub next_token: Option<String>,
}

/// Each side is percent-encoded once more than a form needs.
fn metadata_filter(pairs: &[(String, String)]) -> String {
    let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20");
    let pairs = pairs.iter().map(|(key, value)| (encode(key), encode(value)));
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

/// A client of one server. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) endpoint: Endpoint,
}

impl Client {
    /// Checks the arguments, and makes no connection yet.
    pub fn new(url: &str, api_key: &str) -> Result<Self> {
        Ok(Self { endpoint: Endpoint::new(url)?.with_header(API_KEY_HEADER, secret(api_key, "the API key")?) })
    }

    /// Reaches the sandbox's guest through this server. List entries will not do: they lack the access token.
    pub fn agent(&self, sandbox: &Sandbox) -> Result<Agent> {
        Agent::routed(self.endpoint.without_headers(), sandbox)
    }

    /// Succeeds when the server is ready, whatever the key.
    pub async fn health(&self) -> Result<()> {
        send(self.read(&["health"])?).await.map(drop)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeInfo>> {
        decode(send(self.read(&["nodes"])?).await?).await
    }

    /// Has a cluster's node drained or, with `false`, take work again.
    pub async fn drain(&self, node: &str, is_draining: bool) -> Result<NodeInfo> {
        let method = if is_draining { Method::POST } else { Method::DELETE };
        decode(send(self.endpoint.request(method, &["nodes", node, "drain"])?.timeout(READ_TIMEOUT)).await?).await
    }

    pub async fn usage(&self) -> Result<NodeUsage> {
        decode(send(self.read(&["usage"])?).await?).await
    }

    pub async fn create(&self, request: &NewSandbox) -> Result<Sandbox> {
        decode(self.post(&["v2", "sandboxes"], request).await?).await
    }

    /// Like [`Self::create`], for a sandbox that may run its entrypoint.
    pub async fn create_with(&self, request: &WithEntrypoint<NewSandbox>) -> Result<StartedSandbox> {
        decode(self.post(&["v2", "sandboxes"], request).await?).await
    }

    /// Resumes the sandbox if it is paused, and otherwise extends its deadline.
    pub async fn connect(&self, id: &str, request: &Connect) -> Result<Sandbox> {
        decode(self.post(&["v2", "sandboxes", id, "connect"], request).await?).await
    }

    pub async fn get(&self, id: &str) -> Result<SandboxInfo> {
        decode(send(self.read(&["sandboxes", id])?).await?).await
    }

    /// Every sandbox that matches. The query's `limit` is the size of the pages fetched.
    pub async fn list(&self, query: &ListQuery) -> Result<Vec<SandboxInfo>> {
        self.pages(&["v2", "sandboxes"], query.clone(), |query| &mut query.next_token).await
    }

    /// Every sandbox whose metadata has all of `pairs`.
    pub async fn list_with(&self, pairs: &[(String, String)]) -> Result<Vec<SandboxInfo>> {
        let metadata = Some(metadata_filter(pairs));
        self.list(&ListQuery { metadata, limit: Some(1000), ..ListQuery::default() }).await
    }

    /// Every sandbox that has ended and is still remembered, and whose metadata has all of `pairs`. The latest is first.
    pub async fn ended_with(&self, pairs: &[(String, String)]) -> Result<Vec<EndedSandbox>> {
        let query = PageQuery { metadata: Some(metadata_filter(pairs)), limit: Some(1000), next_token: None };
        self.pages(&["sandboxes-ended"], query, |query| &mut query.next_token).await
    }

    /// What a sandbox has run, been refused and used, also for a while after it has ended.
    pub async fn record(&self, id: &str) -> Result<Activity> {
        decode(send(self.read(&["sandboxes", id, "record"])?).await?).await
    }

    /// A sandbox's events and the end of its console, oldest first, also for a while after it has ended.
    pub async fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        self.log_of(id, None).await
    }

    /// Like [`Self::log`]. Given a service, only that one's part.
    pub async fn log_of(&self, id: &str, service: Option<&str>) -> Result<Vec<LogEntry>> {
        #[derive(serde::Deserialize)]
        struct Reply {
            logs: Vec<LogEntry>,
        }
        let request = self.read(&["v2", "sandboxes", id, "logs"])?.query(&[("limit", u32::MAX)]);
        Ok(decode::<Reply>(send(request.query(&[("service", service)])).await?).await?.logs)
    }

    /// Moves the deadline to `seconds` from now.
    pub async fn set_timeout(&self, id: &str, seconds: u64) -> Result<()> {
        self.post(&["sandboxes", id, "timeout"], &SetTimeout { timeout: seconds }).await.map(drop)
    }

    /// Like [`Self::set_timeout`], but never brings the deadline forward.
    pub async fn refresh(&self, id: &str, seconds: u64) -> Result<()> {
        self.post(&["sandboxes", id, "refreshes"], &Refresh { duration: Some(seconds) }).await.map(drop)
    }

    /// Fails with status 409 if the sandbox is paused already.
    pub async fn pause(&self, id: &str, request: &Pause) -> Result<()> {
        self.post(&["sandboxes", id, "pause"], request).await.map(drop)
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.delete(&["sandboxes", id]).await
    }

    pub async fn fork(&self, id: &str, request: &Fork) -> Result<Vec<ForkResult>> {
        decode(self.post(&["sandboxes", id, "fork"], request).await?).await
    }

    pub async fn rollback(&self, id: &str, snapshot: &str) -> Result<Sandbox> {
        decode(self.post(&["sandboxes", id, "rollback"], &Rollback { snapshot_id: snapshot.into() }).await?).await
    }

    /// Starts a sandbox that has failed from its last snapshot. Of the request, only the timeout counts.
    pub async fn restore(&self, id: &str, request: &Connect) -> Result<Sandbox> {
        let request = Connect { timeout: request.timeout, ..Connect::default() };
        decode(self.post(&["sandboxes", id, "restore"], &request).await?).await
    }

    pub async fn keys(&self) -> Result<Vec<Key>> {
        decode(send(self.read(&["keys"])?).await?).await
    }

    pub async fn create_key(&self, request: &NewKey) -> Result<CreatedKey> {
        decode(self.post(&["keys"], request).await?).await
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.delete(&["keys", id]).await
    }

    pub async fn create_snapshot(&self, id: &str, request: &NewSnapshot) -> Result<Snapshot> {
        Ok(self.take_snapshot(id, request).await?.snapshot)
    }

    /// Like [`Self::create_snapshot`], with any notice for the user.
    pub async fn take_snapshot(&self, id: &str, request: &NewSnapshot) -> Result<TakenSnapshot> {
        decode(self.post(&["sandboxes", id, "snapshots"], request).await?).await
    }

    /// Deletes a snapshot by its ID, or all that have a name. A template of the same name keeps its own builds.
    pub async fn delete_snapshot(&self, name: &str) -> Result<()> {
        self.delete(&["snapshots", name]).await
    }

    /// Every snapshot that matches.
    pub async fn snapshots(&self, query: &TemplateQuery) -> Result<Vec<Snapshot>> {
        self.pages(&["snapshots"], query.clone(), |query| &mut query.next_token).await
    }

    /// Like [`Self::snapshots`], with the image that each was last pushed as.
    pub async fn list_snapshots(&self, query: &TemplateQuery) -> Result<Vec<ListedSnapshot>> {
        self.pages(&["snapshots"], query.clone(), |query| &mut query.next_token).await
    }

    /// Every template that matches.
    pub async fn templates(&self, query: &TemplateQuery) -> Result<Vec<Template>> {
        self.pages(&["v2", "templates"], query.clone(), |query| &mut query.next_token).await
    }

    /// Deletes a template or a snapshot, by ID or name.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        self.delete(&["templates", name]).await
    }

    /// Makes a template from an image in a registry.
    pub async fn pull(&self, request: &Pull) -> Result<PullEvents> {
        self.pull_with(&WithEntrypoint::new(request.clone(), None)).await
    }

    /// Like [`Self::pull`], for a template that may be saved with its entrypoint running.
    pub async fn pull_with(&self, request: &WithEntrypoint<Pull>) -> Result<PullEvents> {
        send(self.endpoint.request(Method::POST, &["templates", "pull"])?.json(request)).await.map(PullEvents::new)
    }

    /// Makes a template from a tar of an OCI layout, or from the output of `docker save`.
    pub async fn import(&self, template: &NewTemplate, archive: impl Into<Body>) -> Result<PullEvents> {
        self.import_with(&WithEntrypoint::new(template.clone(), None), archive).await
    }

    /// Like [`Self::import`], for a template that may be saved with its entrypoint running.
    pub async fn import_with(
        &self,
        template: &WithEntrypoint<NewTemplate>,
        archive: impl Into<Body>,
    ) -> Result<PullEvents> {
        let request = self.endpoint.request(Method::POST, &["templates", "import"])?;
        send(request.query(template).header(CONTENT_TYPE, "application/x-tar").body(archive)).await.map(PullEvents::new)
    }

    pub(crate) fn read(&self, path: &[&str]) -> Result<RequestBuilder> {
        Ok(self.endpoint.request(Method::GET, path)?.timeout(READ_TIMEOUT))
    }

    pub(crate) async fn post(&self, path: &[&str], body: &impl Serialize) -> Result<Response> {
        send(self.endpoint.request(Method::POST, path)?.timeout(CHANGE_TIMEOUT).json(body)).await
    }

    pub(crate) async fn put(&self, path: &[&str], body: &impl Serialize) -> Result<Response> {
        send(self.endpoint.request(Method::PUT, path)?.timeout(CHANGE_TIMEOUT).json(body)).await
    }

    pub(crate) async fn patch(&self, path: &[&str], body: &impl Serialize) -> Result<Response> {
        send(self.endpoint.request(Method::PATCH, path)?.timeout(CHANGE_TIMEOUT).json(body)).await
    }

    pub(crate) async fn delete(&self, path: &[&str]) -> Result<()> {
        send(self.endpoint.request(Method::DELETE, path)?.timeout(CHANGE_TIMEOUT)).await.map(drop)
    }

    pub(crate) async fn pages<Q: Serialize, T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: Q,
        cursor: fn(&mut Q) -> &mut Option<String>,
    ) -> Result<Vec<T>> {
        self.pages_up_to(path, query, cursor, usize::MAX).await
    }

    pub(crate) async fn pages_up_to<Q: Serialize, T: DeserializeOwned>(
        &self,
        path: &[&str],
        mut query: Q,
        cursor: fn(&mut Q) -> &mut Option<String>,
        most: usize,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let response = send(self.read(path)?.query(&query)).await?;
            let next = response.headers().get(NEXT_TOKEN_HEADER).and_then(|token| token.to_str().ok());
            *cursor(&mut query) = next.filter(|token| !token.is_empty()).map(String::from);
            items.extend(decode::<Vec<T>>(response).await?);
            if cursor(&mut query).is_none() || items.len() >= most {
                items.truncate(most);
                return Ok(items);
            }
        }
    }
}
