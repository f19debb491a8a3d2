//! One row of the table of routes.

use aide::{
    OperationInput, OperationOutput,
    generate::GenContext,
    openapi::{Operation, ReferenceOr, StatusCode},
    operation::OperationHandler,
};
use axum::routing::{MethodFilter, MethodRouter, on};

use super::state::{OnAny, OnGateway, OnNode};
use crate::{auth::Permission, cluster::Class};

pub struct Route {
    pub method: Verb,
    pub path: &'static str,
    pub permission: Permission,
    pub answer: Answer,
    /// A route without one is left out of the OpenAPI document.
    pub summary: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    Post,
    Put,
    Patch,
    Delete,
}

impl Verb {
    pub fn filter(self) -> MethodFilter {
        match self {
            Self::Get => MethodFilter::GET,
            Self::Post => MethodFilter::POST,
            Self::Put => MethodFilter::PUT,
            Self::Patch => MethodFilter::PATCH,
            Self::Delete => MethodFilter::DELETE,
        }
    }
}

/// Which process answers a route, and with what.
pub enum Answer {
    /// Whichever is asked.
    Anywhere(Handler<OnAny>),
    /// A node. A cluster's gateway chooses it by the class.
    Node(Class, Handler<OnNode>),
    /// A node for itself, and a cluster's gateway for itself or for all the nodes.
    Each { node: Handler<OnNode>, gateway: Handler<OnGateway> },
    /// A cluster's gateway. Others refuse the feature, which is named in words that follow "does not support".
    Gateway { gateway: Handler<OnGateway>, feature: &'static str },
}

impl Answer {
    pub fn class(&self) -> Option<Class> {
        match self {
            Self::Node(class, _) => Some(*class),
            Self::Anywhere(_) | Self::Each { .. } | Self::Gateway { .. } => None,
        }
    }

    pub fn describe(&self, context: &mut GenContext) -> Operation {
        match self {
            Self::Anywhere(handler) => (handler.describe)(context),
            Self::Node(_, node) | Self::Each { node, .. } => (node.describe)(context),
            Self::Gateway { gateway, .. } => (gateway.describe)(context),
        }
    }
}

/// A function whose state is `S`, and what its types say about it.
pub struct Handler<S> {
    mount: Box<dyn FnOnce(MethodFilter) -> MethodRouter<S>>,
    describe: fn(&mut GenContext) -> Operation,
    describe_input: fn(&mut GenContext, &mut Operation),
}

/// The parts of a request that a handler reads, and so checks itself.
#[derive(Clone, Copy)]
pub struct Reads {
    pub query: bool,
    pub body: bool,
}

impl Reads {
    pub const ALL: Self = Self { query: true, body: true };
}

impl<S: Clone + Send + Sync + 'static> Handler<S> {
    pub fn new<H, I, O, T>(handler: H) -> Self
    where
        H: axum::handler::Handler<T, S> + OperationHandler<I, O>,
        I: OperationInput,
        O: OperationOutput,
        T: 'static,
    {
        Self {
            mount: Box::new(|filter| on(filter, handler)),
            describe: describe::<I, O>,
            describe_input: I::operation_input,
        }
    }

    pub fn mount(self, method: Verb, state: S) -> (MethodRouter, Reads) {
        let mut input = Operation::default();
        aide::generate::in_context(|context| (self.describe_input)(context, &mut input));
        let reads = Reads { query: !input.parameters.is_empty(), body: input.request_body.is_some() };
        ((self.mount)(method.filter()).with_state(state), reads)
    }
}

fn describe<I: OperationInput, O: OperationOutput>(context: &mut GenContext) -> Operation {
    let mut operation = Operation::default();
    I::operation_input(context, &mut operation);
    for (status, response) in O::inferred_responses(context, &mut operation) {
        let responses = operation.responses.get_or_insert_default();
        match status {
            Some(status) => drop(responses.responses.insert(StatusCode::Code(status), ReferenceOr::Item(response))),
            None => responses.default = Some(ReferenceOr::Item(response)),
        }
    }
    operation
}
