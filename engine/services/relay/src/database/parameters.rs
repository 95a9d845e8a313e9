//! libpq's connection parameters, from its sources in its order: the connection string, a service file, the variables.
//!
//! A parameter that is not known, or asks for a protection that the relay lacks, is refused and never ignored. No
//! message holds a value, since a slip in quoting can put a part of the password anywhere.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;

/// Each parameter with its variable, if it has one.
const KNOWN: [(&str, &str); 42] = [
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("client_encoding", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("fallback_application_name", ""),
    ("gssdelegation", ""),
    ("gssencmode", "PGGSSENCMODE"),
    ("gsslib", ""),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("keepalives", ""),
    ("keepalives_count", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("keepalives_retries", ""),
    ("krbsrvname", ""),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("replication", ""),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("service", "PGSERVICE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcompression", ""),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslpassword", ""),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("tcp_user_timeout", ""),
    ("user", "PGUSER"),
];
/// Where Debian's, Red Hat's and PostgreSQL's own builds keep the system's service file.
const SYSTEM_FOLDERS: [&str; 3] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/usr/local/pgsql/etc"];

#[derive(Default)]
pub struct Parameters(BTreeMap<&'static str, String>);

impl Parameters {
    /// `text` is a URL, `key=value` pairs, a database's name, or empty.
    pub fn gather(text: &str) -> anyhow::Result<Parameters> {
        let mut given = Parameters::parse(text.trim()).context("cannot read --database")?;
        let variable = |name: &str| std::env::var(name).ok();
        if let Some(service) = given.0.get("service").cloned().or_else(|| variable("PGSERVICE")) {
            given.fill(Parameters::of_service(&service)?.0);
        }
        given.fill(KNOWN.into_iter().filter_map(|(key, name)| Some((key, variable(name)?))));
        given.fill(variable("PGREQUIRESSL").filter(|it| it.starts_with('1')).map(|_| ("sslmode", "require".into())));

        ensure!(given.get("require_auth").is_none(), "require_auth is not supported; use channel_binding=require");
        ensure!(given.get("sslcertmode") != Some("require"), "sslcertmode=require is not supported");
        given.choice("gssencmode", &[("prefer", ()), ("disable", ())])?;
        given.choice("replication", &[("false", ()), ("off", ()), ("no", ()), ("0", ())])?;
        Ok(given)
    }

    /// An empty value stands for the default.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn list(&self, key: &str) -> Vec<&str> {
        self.get(key).map(|list| list.split(',').collect()).unwrap_or_default()
    }

    pub fn number<T: FromStr>(&self, key: &str) -> anyhow::Result<Option<T>> {
        self.get(key).map(|text| text.trim().parse().map_err(|_| anyhow!("{key} must be a whole number"))).transpose()
    }

    /// The first choice is the default. An empty word is refused: an unset shell variable must not weaken `sslmode`.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> anyhow::Result<T> {
        let word = self.0.get(key).map_or(choices[0].0, String::as_str);
        let words = || choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
        let found = choices.iter().find(|(known, _)| known.eq_ignore_ascii_case(word));
        found.map(|(_, choice)| *choice).with_context(|| format!("{key} must be one of: {}", words()))
    }

    /// The file that is named, or else the one at `usual` in the home folder.
    pub fn file(&self, key: &str, usual: &str) -> PathBuf {
        self.get(key).map_or_else(|| in_home(usual), PathBuf::from)
    }

    fn fill(&mut self, more: impl IntoIterator<Item = (&'static str, String)>) {
        for (key, value) in more {
            self.0.entry(key).or_insert(value);
        }
    }

    fn set(&mut self, key: &str, value: String) -> anyhow::Result<()> {
        let (key, value) = match key {
            "requiressl" => ("sslmode", if value.starts_with('1') { "require" } else { "prefer" }.to_owned()),
            _ => (key, value),
        };
        let known = KNOWN.iter().find(|(known, _)| *known == key);
        self.0.insert(known.with_context(|| format!("{key:?} is not a connection parameter"))?.0, value);
        Ok(())
    }

    fn parse(text: &str) -> anyhow::Result<Parameters> {
        let mut given = Parameters::default();
        match text.strip_prefix("postgresql://").or(text.strip_prefix("postgres://")) {
            Some(rest) => given.read_url(rest)?,
            None if text.contains("://") && !text.split("://").next().is_some_and(|head| head.contains('=')) => {
                bail!("a URL must be like postgres://user@host/name")
            }
            None if text.contains('=') || text.is_empty() => given.read_pairs(text)?,
            None => given.set("dbname", text.to_owned())?,
        }
        Ok(given)
    }

    fn read_pairs(&mut self, mut text: &str) -> anyhow::Result<()> {
        while !text.is_empty() {
            let pair = text.split_once('=').filter(|(key, _)| !key.trim().contains(char::is_whitespace));
            let (key, rest) = pair.context("a word has no \"=\"; put a value with spaces in single quotes")?;
            let rest = rest.trim_start();
            let (is_quoted, mut value) = (rest.starts_with('\''), String::new());
            let mut characters = rest[usize::from(is_quoted)..].chars();
            loop {
                match characters.next() {
                    Some('\\') => value.extend(characters.next()),
                    Some('\'') if is_quoted => break,
                    None if is_quoted => bail!("a quote is not closed"),
                    Some(character) if is_quoted || !character.is_ascii_whitespace() => value.push(character),
                    _ => break,
                }
            }
            self.set(key.trim(), value)?;
            text = characters.as_str().trim_start();
        }
        Ok(())
    }

    /// The `url` crate cannot read a list of hosts, or a user without a host.
    fn read_url(&mut self, text: &str) -> anyhow::Result<()> {
        let (account, text) = text.split_once('@').filter(|(account, _)| !account.contains('/')).unwrap_or(("", text));
        let (user, password) = account.split_once(':').unwrap_or((account, ""));
        let (text, query) = text.split_once('?').unwrap_or((text, ""));
        let (places, name) = text.split_once('/').unwrap_or((text, ""));
        ensure!(!places.contains('@') && !name.contains('@'), "in a name or a password, write @ as %40 and / as %2F");
        let (mut hosts, mut ports) = (Vec::new(), Vec::new());
        for place in places.split(',') {
            let (host, port) = match place.strip_prefix('[') {
                Some(rest) => {
                    let (host, port) = rest.split_once(']').context("an IPv6 address has no \"]\"")?;
                    (host, port.strip_prefix(':').unwrap_or(port))
                }
                None => place.split_once(':').unwrap_or((place, "")),
            };
            hosts.push(host);
            ports.push(port);
        }
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        let parts = [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", name)];
        for (key, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
            self.set(key, decoded(value)?)?;
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').context("a parameter has no \"=\"")? {
                ("ssl", "true") => self.set("sslmode", "require".to_owned())?,
                (key, value) => self.set(&decoded(key)?, decoded(value)?)?,
            }
        }
        Ok(())
    }

    fn of_service(name: &str) -> anyhow::Result<Parameters> {
        let named = std::env::var_os("PGSERVICEFILE").map(PathBuf::from);
        let folders = std::env::var("PGSYSCONFDIR").map_or(SYSTEM_FOLDERS.map(String::from).to_vec(), |one| vec![one]);
        let own = named.or_else(|| Some(in_home(".pg_service.conf")).filter(|file| file.exists()));
        let shared = folders.iter().map(|folder| PathBuf::from(folder).join("pg_service.conf"));
        for file in own.into_iter().chain(shared.filter(|file| file.exists())) {
            let failed = || format!("cannot read the service file {}", file.display());
            let text = std::fs::read_to_string(&file).with_context(failed)?;
            if let Some(found) = Parameters::of_section(&text, name).with_context(failed)? {
                return Ok(found);
            }
        }
        bail!("no service file defines the service {name:?}")
    }

    fn of_section(text: &str, name: &str) -> anyhow::Result<Option<Parameters>> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        if !lines.any(|(line, _)| line.starts_with(&format!("[{name}]"))) {
            return Ok(None);
        }
        let (mut found, section) = (Parameters::default(), lines.take_while(|(line, _)| !line.starts_with('[')));
        // In this file the first value of a parameter counts.
        for (line, number) in section.collect::<Vec<_>>().into_iter().rev() {
            let pair = line.split_once('=').filter(|(key, _)| *key != "service");
            let set = pair.and_then(|(key, value)| found.set(key, value.to_owned()).ok());
            set.with_context(|| format!("line {number} must be a connection parameter, \"=\" and its value"))?;
        }
        Ok(Some(found))
    }
}

fn in_home(path: &str) -> PathBuf {
    std::env::home_dir().map(|home| home.join(path)).unwrap_or_default()
}

fn decoded(text: &str) -> anyhow::Result<String> {
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|it| it != "00" && it.bytes().all(|b| b.is_ascii_hexdigit()));
    ensure!(text.split('%').skip(1).all(is_escape), "a % begins no escape; write it as %25");
    Ok(percent_decode_str(text).decode_utf8().context("an escape is not UTF-8")?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_pairs_and_names_are_read() {
        for (text, expected) in [
            (
                "postgres://a:p%40@h:1,[::1]/d?sslmode=allow",
                "dbname=d|host=h,::1|password=p@|port=1,|sslmode=allow|user=a",
            ),
            ("postgresql://a@/?host=%2Frun&ssl=true", "host=/run|sslmode=require|user=a"),
            (r"host = h password='a \'b' user=c\ d dbname=''", "dbname=|host=h|password=a 'b|user=c d"),
            ("shop", "dbname=shop"),
            ("", ""),
        ] {
            let pairs = Parameters::parse(text).unwrap().0.into_iter().map(|(key, value)| format!("{key}={value}"));
            assert_eq!(pairs.collect::<Vec<_>>().join("|"), expected);
        }
    }

    #[test]
    fn refusal_does_not_repeat_the_password() {
        for text in
            ["password=a hush host=h", "password='hush", "pg://a:hush@h", "postgres://a:x/hush@h", "postgres://:hush%@"]
        {
            let error = format!("{:#}", Parameters::parse(text).err().unwrap());
            assert!(!error.contains("hush"), "{error}");
        }
    }
}
