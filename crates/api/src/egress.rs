//! Header rules and the egress proxy: their checks, their placeholders, and what a sandbox's details show of them.
//!
//! Both arrive as JSON values, and are read here by hand, because serde's errors quote what they could not read, and
//! that may be a password.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;

use serde_json::{Map, Value, json};

use crate::network::{Egress, asks_for_nothing};

const MOST_DOMAINS: usize = 10;
const LONGEST_DOMAIN: usize = 128;
const MOST_HEADERS: usize = 20;
const LONGEST_HEADER_NAME: usize = 64;
const LONGEST_HEADER_VALUE: usize = 2048;
const MOST_SECRETS: usize = 32;
const LONGEST_SECRET_NAME: usize = 128;
const LONGEST_CREDENTIAL: usize = 255;
const LONGEST_HOST: usize = 253;
const LONGEST_CERTIFICATES: usize = 8192;

const SECRET_START: &str = "${e2b.secrets.";
const IDENTITY_START: &str = "${e2b.identity.tokens.";
const RANDOM_PREFIX: &str = "v2.";
/// These say where a request goes and where it ends, so a rule that set one would break the request apart.
const FRAMING_HEADERS: [&str; 8] =
    ["connection", "content-length", "host", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

/// Why a client's `rules` or `egressProxy` is refused. It never quotes a header's value or a password.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invalid(String);

impl fmt::Display for Invalid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Invalid {}

type Result<T> = std::result::Result<T, Invalid>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(Invalid(format!($($message)+)));
        }
    };
}

/// All that the host does to one sandbox's outbound connections. It holds credentials, and so has no `Debug`.
#[derive(Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Proxying {
    pub rules: HeaderRules,
    pub socks: Option<SocksProxy>,
}

impl Proxying {
    pub fn of(egress: &Egress) -> Result<Self> {
        Self::parse(&egress.rules, &egress.egress_proxy)
    }

    pub fn parse(rules: &Value, proxy: &Value) -> Result<Self> {
        Ok(Self { rules: HeaderRules::parse(rules)?, socks: SocksProxy::parse(proxy)? })
    }

    pub fn is_empty(&self) -> bool {
        self.rules.0.is_empty() && self.socks.is_none()
    }

    /// The `rules` and the `egressProxy` from which [`Self::parse`] makes this again.
    pub fn to_json(&self) -> (Value, Value) {
        (self.rules.to_json(), self.socks.as_ref().map_or(Value::Null, SocksProxy::to_json))
    }

    /// What a sandbox's details show: no header with a random placeholder, no password and no certificates.
    pub fn echo(&self) -> Self {
        let mut echo = self.clone();
        for headers in echo.rules.0.values_mut().flatten().flatten() {
            headers.retain(|header| !header.is_presented());
        }
        if let Some(socks) = &mut echo.socks {
            socks.password = None;
            if let Some(tls) = &mut socks.tls {
                tls.certificates = None;
            }
        }
        echo
    }
}

/// By domain, in lower case. Each has at most one rule, and a rule without a `transform` is `None`.
#[derive(Clone, Default, PartialEq)]
pub struct HeaderRules(BTreeMap<String, Vec<Option<Vec<Header>>>>);

impl HeaderRules {
    fn parse(rules: &Value) -> Result<Self> {
        let Some(rules) = object(rules, "rules")? else { return Ok(Self::default()) };
        require!(rules.len() <= MOST_DOMAINS, "rules has {} domains; use at most {MOST_DOMAINS}", rules.len());
        let mut parsed = BTreeMap::new();
        for (key, list) in rules {
            require!(key.len() <= LONGEST_DOMAIN, "a domain in rules is longer than {LONGEST_DOMAIN} characters");
            require!(
                is_dns_name(key.strip_prefix("*.").unwrap_or(key)),
                "rules has {key:?}; use a domain or *.domain, with no scheme, port or path"
            );
            let in_domain = |error: Invalid| Invalid(format!("the rules for {key}: {error}"));
            let earlier = parsed.insert(key.to_ascii_lowercase(), parse_list(list).map_err(in_domain)?);
            require!(earlier.is_none(), "rules has {key:?} twice, in different case; keep one");
        }
        Ok(Self(parsed))
    }

    fn to_json(&self) -> Value {
        let rule = |rule: &Option<Vec<Header>>| match rule {
            None => json!({}),
            Some(headers) => {
                let headers = BTreeMap::from_iter(headers.iter().map(|header| (&header.name, &header.template)));
                json!({"transform": {"headers": headers}})
            }
        };
        let domains = self.0.iter().map(|(domain, list)| (domain.clone(), list.iter().map(rule).collect()));
        if self.0.is_empty() { Value::Null } else { Value::Object(domains.collect()) }
    }

    /// The domains that have a rule with a `transform`. A wildcard keeps its `*.`.
    pub fn domains(&self) -> impl Iterator<Item = &str> {
        let transforming = self.0.iter().filter(|(_, list)| list.iter().any(Option::is_some));
        transforming.map(|(domain, _)| domain.as_str())
    }

    /// The headers for a name in lower case: those of its own rule, or else of the wildcard with the longest suffix.
    pub fn headers_for(&self, name: &str) -> &[Header] {
        let mut wildcards = name.match_indices('.').map(|(dot, _)| format!("*{}", &name[dot..]));
        let list = self.0.get(name).or_else(|| wildcards.find_map(|wildcard| self.0.get(&wildcard)));
        list.and_then(|list| list.first()?.as_deref()).unwrap_or_default()
    }

    pub fn refers_to(&self, secret: &Reference) -> bool {
        self.0.values().flatten().flatten().flatten().flat_map(Header::secrets).any(|known| known == secret)
    }
}

fn parse_list(list: &Value) -> Result<Vec<Option<Vec<Header>>>> {
    if asks_for_nothing(list) {
        return Ok(Vec::new());
    }
    let list = list.as_array().ok_or_else(|| Invalid("give a list, as in [{transform: {headers: {…}}}]".into()))?;
    require!(list.len() <= 1, "there are {}; put all the headers in one", list.len());
    list.iter().map(parse_rule).collect()
}

fn parse_rule(rule: &Value) -> Result<Option<Vec<Header>>> {
    only_fields(rule, "a rule", &["transform"])?;
    let transform = &rule["transform"];
    if transform.is_null() {
        return Ok(None);
    }
    only_fields(transform, "transform", &["headers"])?;
    let Some(headers) = object(&transform["headers"], "headers")? else { return Ok(Some(Vec::new())) };
    require!(headers.len() <= MOST_HEADERS, "there are {} headers; use at most {MOST_HEADERS}", headers.len());
    let headers = headers.iter().map(|(name, value)| Header::parse(name, value)).collect::<Result<Vec<_>>>()?;
    let mut names = BTreeSet::new();
    for Header { name, .. } in &headers {
        require!(names.insert(name.to_ascii_lowercase()), "{name} is there twice, in different case; keep one");
    }
    let secrets = BTreeSet::from_iter(headers.iter().flat_map(Header::secrets)).len();
    require!(secrets <= MOST_SECRETS, "they refer to {secrets} secrets; use at most {MOST_SECRETS}");
    Ok(Some(headers))
}

/// How a placeholder names a secret.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reference {
    /// In lower case.
    Name(String),
    /// The text after `v2.`, which is itself a credential.
    Random(String),
}

impl Reference {
    fn parse(text: &str) -> Option<Self> {
        let is_word = |word: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
            (1..=LONGEST_SECRET_NAME).contains(&word.len()) && word.bytes().all(is_allowed)
        };
        if let Some(random) = text.strip_prefix(RANDOM_PREFIX) {
            return is_word(random).then(|| Self::Random(random.to_owned()));
        }
        let name = text.to_ascii_lowercase();
        (is_word(&name) && !name.starts_with("sec_")).then_some(Self::Name(name))
    }
}

/// Is safe to log.
impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(formatter, "secret named {name}"),
            Self::Random(_) => formatter.write_str("secret with that random placeholder"),
        }
    }
}

#[derive(Clone, PartialEq)]
enum Piece {
    Text(String),
    Secret(Reference),
}

/// One header of a rule.
#[derive(Clone, PartialEq)]
pub struct Header {
    name: String,
    template: String,
    pieces: Vec<Piece>,
}

impl Header {
    fn parse(name: &str, value: &Value) -> Result<Self> {
        let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        require!(
            (1..=LONGEST_HEADER_NAME).contains(&name.len()) && name.bytes().all(is_token),
            "a header's name must be 1 to {LONGEST_HEADER_NAME} letters, digits and marks such as - and _"
        );
        require!(
            !FRAMING_HEADERS.contains(&name.to_ascii_lowercase().as_str()),
            "{name} belongs to the connection, and no rule can set it; leave it out"
        );
        let template = value.as_str().ok_or_else(|| Invalid(format!("the value of {name} must be a string")))?;
        require!(
            template.len() <= LONGEST_HEADER_VALUE,
            "the value of {name} has {} bytes; use at most {LONGEST_HEADER_VALUE}, or store it as a secret",
            template.len()
        );
        require!(
            template.bytes().all(|byte| byte == b'\t' || !byte.is_ascii_control()),
            "the value of {name} has a line break or another control character; take it out"
        );
        let pieces = parse_pieces(template).map_err(|error| Invalid(format!("the value of {name} {error}")))?;
        Ok(Self { name: name.to_owned(), template: template.to_owned(), pieces })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Reference> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Secret(reference) => Some(reference),
            Piece::Text(_) => None,
        })
    }

    /// Whether it has a random placeholder. It is then expanded only for a guest that sends [`Self::unexpanded`].
    pub fn is_presented(&self) -> bool {
        self.secrets().any(|secret| matches!(secret, Reference::Random(_)))
    }

    pub fn unexpanded(&self) -> &str {
        trim(&self.template)
    }

    /// Fails with the first secret that has no value. What a value holds is never expanded in turn.
    pub fn expand(&self, values: &BTreeMap<Reference, String>) -> std::result::Result<String, &Reference> {
        let mut expanded = String::new();
        for piece in &self.pieces {
            expanded.push_str(match piece {
                Piece::Text(text) => text,
                Piece::Secret(reference) => values.get(reference).ok_or(reference)?,
            });
        }
        Ok(trim(&expanded).to_owned())
    }
}

fn trim(value: &str) -> &str {
    value.trim_matches([' ', '\t'])
}

fn parse_pieces(template: &str) -> Result<Vec<Piece>> {
    require!(
        !template.contains(IDENTITY_START),
        "names an identity token, which this server does not issue; use a secret"
    );
    let mut parts = template.split(SECRET_START);
    let mut pieces = vec![Piece::Text(parts.next().unwrap_or_default().to_owned())];
    for part in parts {
        let unclosed =
            || Invalid("has a placeholder that is not closed, or has another inside it; end it with }".into());
        let (inside, after) = part.split_once('}').ok_or_else(unclosed)?;
        let misnamed = || {
            Invalid(format!(
                "has a placeholder that no secret could have; a name is 1 to {LONGEST_SECRET_NAME} letters, digits, _ \
                 and -, and does not begin with sec_"
            ))
        };
        pieces.push(Piece::Secret(Reference::parse(inside).ok_or_else(misnamed)?));
        pieces.push(Piece::Text(after.to_owned()));
    }
    Ok(pieces)
}

/// The SOCKS5 server through which all of a sandbox's TCP connections go.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct SocksProxy {
    /// A name or an IPv4 address.
    pub host: String,
    pub port: u16,
    pub username: Option<String>,
    pub password: Option<String>,
    pub tls: Option<SocksTls>,
}

#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct SocksTls {
    pub server_name: Option<String>,
    /// PEM, trusted in place of the host's roots.
    pub certificates: Option<String>,
}

impl SocksProxy {
    fn parse(proxy: &Value) -> Result<Option<Self>> {
        if asks_for_nothing(proxy) || object(proxy, "egressProxy")?.is_none() {
            return Ok(None);
        }
        only_fields(proxy, "egressProxy", &["address", "username", "password", "tls"])?;
        let address = text(proxy, "address", LONGEST_HOST + ":65535".len())?.unwrap_or_default();
        let split = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
        let Some((host, port)) = split.filter(|(host, port)| is_host(host) && *port != 0) else {
            let advice =
                "egressProxy's address must be HOST:PORT, with a name or an IPv4 address, and no scheme or login";
            return Err(Invalid(advice.into()));
        };
        let username = text(proxy, "username", LONGEST_CREDENTIAL)?;
        let password = text(proxy, "password", LONGEST_CREDENTIAL)?;
        require!(password.is_none() || username.is_some(), "egressProxy has a password; give its username too");
        Ok(Some(Self { host: host.to_owned(), port, username, password, tls: SocksTls::parse(&proxy["tls"])? }))
    }

    fn to_json(&self) -> Value {
        let tls = self.tls.as_ref().map(|tls| {
            without_nulls(json!({"enabled": true, "serverName": tls.server_name, "caCert": tls.certificates}))
        });
        let address = format!("{}:{}", self.host, self.port);
        without_nulls(json!({"address": address, "username": self.username, "password": self.password, "tls": tls}))
    }
}

impl SocksTls {
    fn parse(tls: &Value) -> Result<Option<Self>> {
        if tls.is_null() {
            return Ok(None);
        }
        only_fields(tls, "egressProxy's tls", &["enabled", "serverName", "caCert"])?;
        let unsaid = || Invalid("egressProxy's tls needs enabled, as true or false".into());
        let is_enabled = tls["enabled"].as_bool().ok_or_else(unsaid)?;
        let server_name = text(tls, "serverName", LONGEST_HOST)?;
        let certificates = text(tls, "caCert", LONGEST_CERTIFICATES)?;
        require!(server_name.as_deref().is_none_or(is_host), "egressProxy's serverName must be a name or an address");
        require!(
            is_enabled || (server_name.is_none() && certificates.is_none()),
            "egressProxy's tls is not enabled; enable it, or leave out serverName and caCert"
        );
        Ok(is_enabled.then_some(Self { server_name, certificates }))
    }
}

fn object<'a>(value: &'a Value, what: &str) -> Result<Option<&'a Map<String, Value>>> {
    // Some languages write an empty object as an empty list.
    let is_nothing = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    require!(is_nothing || value.is_object(), "{what} must be an object");
    Ok(value.as_object())
}

fn only_fields(value: &Value, what: &str, known: &[&str]) -> Result<()> {
    let fields = value.as_object().ok_or_else(|| Invalid(format!("{what} must be an object")))?;
    match fields.iter().find(|(field, value)| !known.contains(&field.as_str()) && !value.is_null()) {
        Some((field, _)) => Err(Invalid(format!("{what} has no field `{field:.64}`; it takes {}", known.join(", ")))),
        None => Ok(()),
    }
}

/// A string of the proxy's. An empty one counts as absent.
fn text(fields: &Value, name: &str, longest: usize) -> Result<Option<String>> {
    let value = &fields[name];
    require!(value.is_null() || value.is_string(), "egressProxy's {name} must be a string");
    let text = value.as_str().unwrap_or_default();
    require!(text.len() <= longest, "egressProxy's {name} has {} bytes; use at most {longest}", text.len());
    Ok(Some(text.to_owned()).filter(|text| !text.is_empty()))
}

fn without_nulls(mut value: Value) -> Value {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !field.is_null());
    }
    value
}

fn is_host(text: &str) -> bool {
    text.parse::<Ipv4Addr>().is_ok() || is_dns_name(text)
}

fn is_dns_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        (1..=63).contains(&label.len()) && label.bytes().all(is_allowed) && label.trim_matches('-') == label
    };
    // One that ends in a number is an address, and TLS has no server name for those.
    let is_numeric = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    name.len() <= LONGEST_HOST && name.split('.').all(is_label) && !is_numeric
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(headers: Value) -> Value {
        json!([{"transform": {"headers": headers}}])
    }

    fn parse(rules: Value) -> Proxying {
        Proxying::parse(&rules, &Value::Null).unwrap()
    }

    #[track_caller]
    fn assert_refused(rules: Value, proxy: Value, cause: &str) {
        let error = Proxying::parse(&rules, &proxy).err().expect("it was accepted").to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }

    #[test]
    fn the_exact_name_wins_and_then_the_longest_wildcard() {
        let named = |name: &str| rule(json!({name: ""}));
        let rules =
            json!({"*.test": named("top"), "*.A.test": named("deep"), "x.a.test": named("exact"), "y.a.test": []});
        let rules = parse(rules).rules;
        let chosen = |name| rules.headers_for(name).first().map(Header::name);
        assert_eq!(chosen("x.a.test"), Some("exact"));
        assert_eq!(chosen("w.x.a.test"), Some("deep"));
        assert_eq!(chosen("a.test"), Some("top"));
        assert_eq!(chosen("ba.test"), Some("top"));
        assert_eq!([chosen("y.a.test"), chosen("test"), chosen("a.test.other")], [None; 3]);
    }

    #[test]
    fn values_are_expanded_once() {
        let value = " ${e2b.secrets.One}:${e2b.secrets.two} ${HOME} ${e2b.secrets} ";
        let rules = parse(json!({"a.test": rule(json!({"X": value}))})).rules;
        let header = &rules.headers_for("a.test")[0];
        let name = |name: &str| Reference::Name(name.to_owned());
        let mut values = BTreeMap::from([(name("one"), "${e2b.secrets.two}".to_owned())]);
        assert!(header.expand(&values) == Err(&name("two")));
        values.insert(name("two"), "2".to_owned());
        assert_eq!(header.expand(&values).ok().unwrap(), "${e2b.secrets.two}:2 ${HOME} ${e2b.secrets}");
    }

    #[test]
    fn the_echo_has_no_credential() {
        let headers = json!({"Named": "${e2b.secrets.KEY}", "Random": "Bearer ${e2b.secrets.v2.hunter2}"});
        let rules = json!({"A.test": rule(headers), "b.test": [], "c.test": [{}]});
        let tls = json!({"enabled": true, "serverName": "s.test", "caCert": "hunter2"});
        let proxy = json!({"address": "p.test:1080", "username": "u", "password": "hunter2", "tls": tls});
        let whole = Proxying::parse(&rules, &proxy).unwrap();
        assert_eq!(whole.to_json().1, proxy);
        let (rules, proxy) = whole.echo().to_json();
        assert_eq!(
            rules,
            json!({"a.test": rule(json!({"Named": "${e2b.secrets.KEY}"})), "b.test": [], "c.test": [{}]})
        );
        let tls = json!({"enabled": true, "serverName": "s.test"});
        assert_eq!(proxy, json!({"address": "p.test:1080", "username": "u", "tls": tls}));
    }

    #[test]
    fn rules_are_accepted_up_to_each_limit_and_no_further() {
        let numbered = |count, entry: &dyn Fn(usize) -> (String, Value)| Value::Object((0..count).map(entry).collect());
        let in_a_rule = |headers| json!({"a.test": rule(headers)});
        let secrets = |count| (0..count).map(|index| format!("${{e2b.secrets.s{index}}}")).collect::<String>();
        let cases: [(usize, &dyn Fn(usize) -> Value); 7] = [
            (10, &|count| numbered(count, &|index| (format!("d{index}.test"), json!([])))),
            (128, &|length| json!({format!("{}{}", "a.".repeat(50), "b".repeat(length - 100)): []})),
            (1, &|count| json!({"a.test": vec![json!({}); count]})),
            (20, &|count| in_a_rule(numbered(count, &|index| (format!("h{index}"), json!(""))))),
            (64, &|length| in_a_rule(json!({"h".repeat(length): ""}))),
            (2048, &|length| in_a_rule(json!({"h": "v".repeat(length)}))),
            (32, &|count| in_a_rule(json!({"h": secrets(count), "again": secrets(1)}))),
        ];
        for (limit, rules) in cases {
            parse(rules(limit));
            assert!(Proxying::parse(&rules(limit + 1), &Value::Null).is_err(), "{limit}");
        }
    }

    #[test]
    fn bad_rules_are_refused_with_their_cause() {
        for domain in ["*", "", "a.*.test", "https://a.test", "a.test:443", "192.0.2.1", "a..test", "é.test"] {
            assert_refused(json!({domain: []}), Value::Null, "use a domain");
        }
        assert_refused(json!({"a.test": [], "A.test": []}), Value::Null, "twice");
        assert_refused(json!({"a.test": [{"headers": {}}]}), Value::Null, "no field `headers`");
        assert_refused(json!(["hunter2"]), Value::Null, "must be an object");
        for (headers, cause) in [
            (json!({"X: hunter2": ""}), "name must be"),
            (json!({"Content-Length": "0"}), "belongs to the connection"),
            (json!({"x": "", "X": ""}), "twice"),
            (json!({"X": ["hunter2"]}), "must be a string"),
            (json!({"X": "hunter2\r\nY: z"}), "line break"),
            (json!({"X": "${e2b.secrets.v2.hunter2"}), "not closed"),
            (json!({"X": "${e2b.secrets.${e2b.secrets.a}}"}), "another inside"),
            (json!({"X": "${e2b.secrets.}"}), "no secret could have"),
            (json!({"X": "${e2b.secrets.SEC_hunter2}"}), "no secret could have"),
            (json!({"X": "${e2b.identity.tokens.aws}"}), "identity token"),
        ] {
            assert_refused(json!({"a.test": rule(headers)}), Value::Null, cause);
        }
    }

    #[test]
    fn bad_proxies_are_refused_with_their_cause() {
        let address = "p.test:1080";
        for (proxy, cause) in [
            (json!({"username": "u"}), "HOST:PORT"),
            (json!({"address": "u:hunter2@p.test:1080"}), "HOST:PORT"),
            (json!({"address": "p.test:0"}), "HOST:PORT"),
            (json!({"address": "[2001:db8::1]:1080"}), "IPv4"),
            (json!({"address": address, "password": "hunter2"}), "username"),
            (json!({"address": address, "username": "u", "password": "hunter2".repeat(37)}), "at most 255"),
            (json!({"address": address, "pass": "hunter2"}), "no field `pass`"),
            (json!({"address": address, "tls": {}}), "needs enabled"),
            (json!({"address": address, "tls": {"enabled": false, "serverName": "s.test"}}), "not enabled"),
            (json!({"address": address, "tls": {"enabled": true, "caCert": "c".repeat(8193)}}), "at most 8192"),
        ] {
            assert_refused(Value::Null, proxy, cause);
        }
    }
}
