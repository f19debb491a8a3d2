//! What every request of the API goes through before its handler, in every role.

use std::{sync::Arc, time::Duration};

use aenv_api::{history::AuditEntry, team::TEAM_HEADER};
use aenv_node::{Node, Phases};
use axum::{
    body::Body,
    extract::{FromRequestParts, MatchedPath, RawPathParams, Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, request::Parts};
use jiff::Timestamp;

use super::{call::Call, route::Reads, volumes::content};
use crate::{
    audit::{Audited, LONGEST_SUBJECT, SUBJECT_HEADER},
    auth::{Caller, PeerHeader, Permission},
    error::{Error, Result, SHOULD_RETRY},
    extract::{self, decode, sandbox_id},
    shared::Shared,
    timeouts::fail_if_stalled,
};

/// The terms of one route.
pub struct Gate {
    pub shared: Arc<Shared>,
    pub permission: Permission,
    pub reads: Reads,
    pub makes_sandboxes: bool,
    /// Present if this node acts on the sandbox that the path names, which must then be the caller's team's.
    pub keeper: Option<Node>,
    /// How long the next piece of a body may take.
    pub body_timeout: Duration,
}

pub async fn pass(State(gate): State<Arc<Gate>>, mut request: Request, next: Next) -> Response {
    // Health checks and the console's files would drown the requests that matter.
    let observed = (!gate.permission.is_keyless()).then(|| gate.shared.telemetry.begin(&mut request));
    let mut call = Call {
        caller: Caller::Anonymous,
        names_team: request.headers().contains_key(TEAM_HEADER),
        phases: Phases::start(),
        kept: request.extensions().get::<PeerHeader>().and_then(|header| header.kept),
        subject: Arc::default(),
    };
    let is_about_content = request.uri().path().starts_with(content::PREFIX);
    let mut audited = None;
    let mut response = match gate.admit(request, &mut call, &mut audited).await {
        Ok(request) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    // Only a 503 promises that no sandbox was started. After another of the server's errors, a retry could make a second.
    let status = response.status();
    if gate.makes_sandboxes && status.is_server_error() && status != StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
    if is_about_content {
        response = content::with_text_code(response).await;
    }
    gate.finish_audit(audited, &call, &mut response).await;
    if let Some(observed) = observed {
        observed.end(&call.caller, &call.phases, &mut response);
    }
    response
}

impl Gate {
    /// Fills in the caller and begins the audit log's entry, even of a request that is then refused.
    async fn admit<'a>(
        &'a self,
        request: Request,
        call: &mut Call,
        audited: &mut Option<Audited<'a>>,
    ) -> Result<Request> {
        let (mut head, body) = request.into_parts();
        call.caller = self.identify(&head).await?;
        let acting = self.shared.keys.act_in_named_team(&mut call.caller, &head.headers).await;
        let named = first_parameter(&mut head).await;
        *audited = self.begin_audit(&head, &call.caller, &named);
        acting?;
        if !self.permission.allows(&call.caller) {
            return Err(self.refusal(&call.caller));
        }
        if let Some((node, team)) = self.keeper.as_ref().zip(call.caller.team()) {
            node.of(team).require_own(sandbox_id(&named)).await?;
        }
        if !self.reads.query {
            extract::refuse_query(&head.uri)?;
        }
        let mut body = fail_if_stalled(body, self.body_timeout);
        if !self.reads.body {
            extract::refuse_body(std::mem::replace(&mut body, Body::empty())).await?;
        }
        head.extensions.insert(call.clone());
        Ok(Request::from_parts(head, body))
    }

    async fn identify(&self, head: &Parts) -> Result<Caller> {
        if let Some(header) = head.extensions.get::<PeerHeader>() {
            return Ok(header.caller.clone());
        }
        if self.permission.is_keyless() {
            return Ok(Caller::Anonymous);
        }
        // A node is seldom shown a key, so it does not follow their changes in the background.
        if self.shared.is_cluster_node {
            self.shared.keys.refresh().await;
        }
        self.shared.keys.check(&head.headers).await
    }

    fn refusal(&self, caller: &Caller) -> Error {
        let message = match (caller, self.permission.role()) {
            (Caller::Key { role, .. }, Some(needed)) => format!(
                "this key's role is {}, and this needs the role {}; ask an administrator for such a key",
                role.as_str(),
                needed.as_str()
            ),
            _ => format!("{caller} may not use this route"),
        };
        Error::new(StatusCode::FORBIDDEN, message).with_code("forbidden")
    }

    /// The process that has checked the key keeps the log.
    fn begin_audit(&self, head: &Parts, caller: &Caller, named: &str) -> Option<Audited<'_>> {
        let Caller::Key { id, team, .. } = caller else { return None };
        let is_change = matches!(self.permission, Permission::Write | Permission::Admin) && !head.method.is_safe();
        let route =
            head.extensions.get::<MatchedPath>().filter(|_| is_change && !self.shared.is_cluster_node)?.as_str();
        let subject = if route.contains("/sandboxes/{id}") { sandbox_id(named) } else { named };
        let mut entry = AuditEntry::default();
        entry.time = Timestamp::now();
        entry.key = id.clone();
        entry.team = team.clone();
        entry.action = format!("{} {route}", head.method);
        entry.is_administrative = self.permission == Permission::Admin;
        entry.subject = format!("{subject:.LONGEST_SUBJECT$}");
        Some(self.shared.audit.begin(entry))
    }

    async fn finish_audit(&self, audited: Option<Audited<'_>>, call: &Call, response: &mut Response) {
        let from_node = response.headers_mut().remove(SUBJECT_HEADER);
        let noted = call.subject.get().map(|subject| format!("{subject:.LONGEST_SUBJECT$}"));
        if self.shared.is_cluster_node {
            if let Some(subject) = noted.and_then(|subject| HeaderValue::try_from(extract::encode(&subject)).ok()) {
                response.headers_mut().insert(SUBJECT_HEADER, subject);
            }
            return;
        }
        let Some(mut audited) = audited else { return };
        audited.entry.status = Some(response.status().as_u16());
        if let Some(subject) = noted.or_else(|| Some(decode(from_node?.to_str().ok()?))) {
            audited.entry.subject = subject;
        }
        drop(audited);
        // Changes to keys and teams are few, and are the ones that a crash must not hide.
        if self.permission == Permission::Admin {
            self.shared.audit.flush().await;
        }
    }
}

/// Empty if the route has none.
async fn first_parameter(head: &mut Parts) -> String {
    let parameters = RawPathParams::from_request_parts(head, &()).await.ok();
    parameters.iter().flatten().next().map(|(_, value)| value.to_owned()).unwrap_or_default()
}
