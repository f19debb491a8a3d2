//! Refusing the fields of a body, and the parameters of a query, that a route would not read.
//!
//! Serde drops what a type does not have, so a misspelt `denyOut` would leave a network open. The names that a type does
//! have are taken from its JSON schema, which unlike `deny_unknown_fields` also works for flattened types.
//!
//! A field that is null or empty asks for nothing, so it is never refused. Generated clients send many such.

use std::{
    any::TypeId,
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock},
};

use parking_lot::RwLock;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// How alike two names must be, from 0 to 1, for one to be offered in place of the other.
const ALIKE: f64 = 0.88;
const LONGEST_SHOWN: usize = 64;

/// What becomes of a field that is not in its type's schema.
enum Rule {
    Accept,
    AtMost(u64, &'static str),
    Refuse(&'static str),
}

fn rule(type_name: &str, field: &str) -> Option<Rule> {
    Some(match (type_name, field) {
        // Serde's aliases, which schemas leave out.
        ("NewSandbox" | "ColdSandbox" | "ComposeSandbox" | "NetworkUpdate", "allowInternetAccess")
        | ("AutoResume", "policy")
        | ("LogQuery", "start") => Rule::Accept,
        // The handlers refuse these, and say what to do instead.
        ("NewSandbox" | "ColdSandbox" | "ComposeSandbox", "iam" | "volumeMounts" | "secrets") => Rule::Accept,
        // The handlers read this from the fields that the released type keeps aside.
        ("NewSandbox" | "ColdSandbox" | "ComposeSandbox", "customExtensionParams") => Rule::Accept,
        // The SDKs act on this themselves, by running `mcp-gateway` in the new sandbox. They use neither other route.
        ("NewSandbox", "mcp") => Rule::Accept,
        // Old SDKs ask for an access token with this. Every sandbox has one, and they use it whatever they asked for.
        ("NewSandbox" | "ColdSandbox" | "ComposeSandbox", "secure") => Rule::Accept,
        // E2B's CLI sends the ID of a project there. Here the key decides the team.
        ("NewBuild" | "Selection", "teamID") => Rule::Accept,
        // They ask for a template whose sandboxes can be given another size, which is true of every template.
        ("NewBuild", "maxCpuCount" | "maxMemoryMB") => Rule::Accept,
        ("NewBuild", "minFreeDiskMb") => Rule::AtMost(aenv_image::DISK_SIZE >> 20, "the size of every template's disk"),
        // The SDKs have acted on these themselves, when they packed and sent the step's files.
        ("Step", "forceUpload" | "resolveSymlinks" | "gzip") => Rule::Accept,
        ("NewSandbox", "image" | "credentials" | "attachedDrives" | "diskSizeMB" | "extraBootArgs") => {
            Rule::Refuse("a template's machine is fixed, so only POST /sandboxes-cold takes it")
        }
        _ => return None,
    })
}

/// The part of a request that has the names.
#[derive(Clone, Copy)]
pub enum Part {
    Body,
    Query,
}

/// Fails if `given` has a name that reading it as a `T` would drop.
pub fn check<T: JsonSchema + 'static>(part: Part, given: &Map<String, Value>) -> Result<()> {
    match &*Shape::of::<T>() {
        Shape::Object(object) => object.check(part, "", given),
        Shape::List(_) | Shape::Map(_) | Shape::Other => Ok(()),
    }
}

/// Like [`check`], for a route that does not read this part at all.
pub fn check_unread(part: Part, given: &Map<String, Value>) -> Result<()> {
    Object::default().check(part, "", given)
}

pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
        _ => value.is_null(),
    }
}

/// The names in a type. No request's type contains itself.
enum Shape {
    Object(Object),
    List(Box<Shape>),
    /// An object whose names are the client's.
    Map(Box<Shape>),
    /// A plain value.
    Other,
}

#[derive(Default)]
struct Object {
    type_name: String,
    fields: BTreeMap<String, Shape>,
}

impl Shape {
    fn of<T: JsonSchema + 'static>() -> Arc<Self> {
        static KNOWN: LazyLock<RwLock<HashMap<TypeId, Arc<Shape>>>> = LazyLock::new(RwLock::default);
        if let Some(shape) = KNOWN.read().get(&TypeId::of::<T>()) {
            return shape.clone();
        }
        let root = SchemaGenerator::default().into_root_schema_for::<T>().to_value();
        let shape = Arc::new(Self::read(&root, &root, &T::schema_name()));
        KNOWN.write().insert(TypeId::of::<T>(), shape.clone());
        shape
    }

    /// An enum gets the fields of all its variants.
    fn read(root: &Value, schema: &Value, type_name: &str) -> Self {
        if let Some(items) = schema.get("items") {
            return Self::List(Box::new(Self::read(root, items, "")));
        }
        if let Some(values) = schema.get("additionalProperties").filter(|_| schema.get("properties").is_none()) {
            return Self::Map(Box::new(Self::read(root, values, "")));
        }
        let mut parts = Vec::new();
        if let Some(name) = schema["$ref"].as_str().and_then(|path| path.strip_prefix("#/$defs/")) {
            parts.push(Self::read(root, &root["$defs"][name], name));
        }
        for choice in ["allOf", "anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()).flatten() {
            parts.push(Self::read(root, choice, ""));
        }
        let mut whole = Object { type_name: type_name.to_owned(), fields: BTreeMap::new() };
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            whole.fields.insert(name.clone(), Self::read(root, field, ""));
        }
        for part in parts {
            match part {
                Self::Object(part) => {
                    whole.fields.extend(part.fields);
                    if whole.type_name.is_empty() {
                        whole.type_name = part.type_name;
                    }
                }
                Self::List(_) | Self::Map(_) => return part,
                Self::Other => {}
            }
        }
        if whole.fields.is_empty() { Self::Other } else { Self::Object(whole) }
    }

    /// A value of the wrong kind is left for serde to refuse.
    fn check(&self, part: Part, path: &str, given: &Value) -> Result<()> {
        match (self, given) {
            (Self::Object(object), Value::Object(given)) => object.check(part, &format!("{path}."), given),
            (Self::List(shape), Value::Array(items)) => items
                .iter()
                .enumerate()
                .try_for_each(|(index, item)| shape.check(part, &format!("{path}[{index}]"), item)),
            (Self::Map(shape), Value::Object(items)) => items
                .iter()
                .try_for_each(|(name, item)| shape.check(part, &format!("{path}.{name:.LONGEST_SHOWN$}"), item)),
            _ => Ok(()),
        }
    }
}

impl Object {
    fn check(&self, part: Part, prefix: &str, given: &Map<String, Value>) -> Result<()> {
        for (name, value) in given.iter().filter(|(_, value)| !is_empty(value)) {
            let name: String = name.chars().take(LONGEST_SHOWN).collect();
            let path = format!("{prefix}{name}");
            if let Some(shape) = self.fields.get(&name) {
                shape.check(part, &path, value)?;
                continue;
            }
            let advice = match rule(&self.type_name, &name) {
                Some(Rule::Accept) => continue,
                Some(Rule::AtMost(most, _)) if value.as_u64().is_some_and(|value| value <= most) => continue,
                Some(Rule::AtMost(most, why)) => {
                    return Err(Error::invalid(format!("`{path}` must be a number up to {most}, {why}")));
                }
                Some(Rule::Refuse(advice)) => advice.to_owned(),
                None => self.advice(prefix, &name),
            };
            let noun = match part {
                Part::Body => "field",
                Part::Query => "query parameter",
            };
            let message = format!("`{path}` is not a {noun} of this route; {advice}");
            return Err(Error::invalid(message).with_code("unknown_field"));
        }
        Ok(())
    }

    /// Offers the nearest name, here or one level down, or else all that there are.
    fn advice(&self, prefix: &str, given: &str) -> String {
        let plain = |name: &str| name.replace(['_', '-'], "").to_lowercase();
        let likeness = |name: &str| strsim::jaro_winkler(&plain(given), &plain(name));
        let mut candidates = Vec::new();
        for (name, shape) in &self.fields {
            candidates.push((likeness(name), name.clone()));
            if let Shape::Object(inner) = shape {
                candidates.extend(inner.fields.keys().map(|field| (likeness(field), format!("{name}.{field}"))));
            }
        }
        match candidates.into_iter().max_by(|one, other| one.0.total_cmp(&other.0)) {
            None => "it takes none".to_owned(),
            Some((likeness, nearest)) if likeness >= ALIKE => format!("did you mean `{prefix}{nearest}`?"),
            Some(_) => {
                let names: Vec<_> = self.fields.keys().map(String::as_str).collect();
                format!("leave it out, or use one of {}", names.join(", "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_api::{
        build::{NewBuild, Plan},
        network::NetworkUpdate,
        sandbox::NewSandbox,
        storage::ColdSandbox,
        template::Pull,
    };
    use serde_json::json;

    use super::*;

    /// Empty if the body is accepted.
    fn refusal<T: JsonSchema + 'static>(body: Value) -> String {
        let checked = check::<T>(Part::Body, body.as_object().unwrap());
        checked.err().map(|error| error.into_body().message).unwrap_or_default()
    }

    #[test]
    fn a_wrong_name_is_refused_with_the_right_one_at_any_depth() {
        let drives = json!([{"driveID": "a", "source": {"image": "b"}}, {"read_only": false}]);
        let stages = json!([{"steps": [{"documents": [{"txt": "a"}]}]}]);
        for (message, wrong, right) in [
            (refusal::<NewSandbox>(json!({"network": {"deny_out": ["a"]}})), "network.deny_out", "network.denyOut"),
            (refusal::<NewSandbox>(json!({"denyOut": ["a"]})), "denyOut", "network.denyOut"),
            (refusal::<NewSandbox>(json!({"autoResume": {"enable": true}})), "autoResume.enable", "autoResume.enabled"),
            (refusal::<NetworkUpdate>(json!({"deny_out": ["a"]})), "deny_out", "denyOut"),
            (refusal::<ColdSandbox>(json!({"env_vars": {"A": "b"}})), "env_vars", "envVars"),
            (
                refusal::<ColdSandbox>(json!({"attachedDrives": drives})),
                "attachedDrives[1].read_only",
                "attachedDrives[1].readOnly",
            ),
            (refusal::<Pull>(json!({"image": "a", "memoryMb": 1})), "memoryMb", "memoryMB"),
            (
                refusal::<Plan>(json!({"stages": stages})),
                "stages[0].steps[0].documents[0].txt",
                "stages[0].steps[0].documents[0].text",
            ),
            (
                refusal::<Plan>(json!({"fromImageRegistry": {"type": "registry", "user_name": "a"}})),
                "fromImageRegistry.user_name",
                "fromImageRegistry.username",
            ),
        ] {
            assert_eq!(message, format!("`{wrong}` is not a field of this route; did you mean `{right}`?"));
        }
    }

    #[test]
    fn a_field_that_cannot_be_honoured_is_refused_with_advice() {
        assert!(refusal::<NewSandbox>(json!({"diskSizeMB": 1})).contains("/sandboxes-cold"));
        assert!(refusal::<NetworkUpdate>(json!({"maskRequestHost": "a"})).contains("one of allowOut, allow_internet"));
        assert!(refusal::<NewBuild>(json!({"minFreeDiskMb": 65537})).contains("up to 65536"));
    }

    #[test]
    fn what_the_sdks_send_is_accepted() {
        let step =
            json!({"type": "COPY", "args": ["a", "b"], "forceUpload": true, "resolveSymlinks": true, "gzip": false});
        let login = json!({"type": "registry", "username": "a", "password": "b"});
        let aws = json!({"type": "aws", "awsAccessKeyId": "a", "awsSecretAccessKey": "b", "awsRegion": "c"});
        let gcp = json!({"type": "gcp", "serviceAccountJson": "{}"});
        for message in [
            refusal::<NewSandbox>(json!({"secure": true, "metadata": {"any_name": "a"}, "allowInternetAccess": false})),
            refusal::<NewSandbox>(json!({"new": null, "newer": [], "newest": {}})),
            refusal::<NewBuild>(json!({"teamID": "a", "maxCpuCount": 4, "maxMemoryMB": 4096, "minFreeDiskMb": 512})),
            refusal::<Plan>(json!({"fromImage": "a", "fromImageRegistry": login, "force": false, "steps": [step]})),
            refusal::<Plan>(json!({"fromImageRegistry": aws, "stages": [{"fromImageRegistry": gcp}]})),
        ] {
            assert_eq!(message, "");
        }
    }
}
