//! Checks a database's certificate against a file of authorities, by the rules that libpq has from OpenSSL.
//!
//! rustls's own check refuses what PostgreSQL's manual tells people to make: certificates of version 1, those that are
//! their own authority, and those with only a common name. It is still used for a chain with name constraints, which
//! are not worked out here.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme};
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::prelude::{ASN1Time, CertificateRevocationList, FromDer, X509Certificate, X509Version};

/// The most certificates that a server may send, and the most in a chain.
const LONGEST_CHAIN: usize = 16;

#[derive(Debug)]
pub struct Authorities {
    pub certificates: Vec<CertificateDer<'static>>,
    /// A chain must go on to a certificate that is its own issuer.
    pub needs_root: bool,
    /// If given, each issuer in the chain needs a list among these.
    pub revocations: Option<Vec<CertificateRevocationListDer<'static>>>,
}

#[derive(Debug)]
pub struct Verifier {
    algorithms: WebPkiSupportedAlgorithms,
    /// Without them any certificate will do. That is for the modes that accept no TLS at all.
    authorities: Option<Authorities>,
    checks_name: bool,
}

/// rustls shows a cause of ours in its `Debug` form.
struct Cause(String);

impl fmt::Debug for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Cause {}

fn demand(holds: bool, certificate: &X509Certificate<'_>, otherwise: &str) -> Result<(), Error> {
    let cause = || Cause(format!("the certificate of {:?} {otherwise}", certificate.subject().to_string()));
    if holds { Ok(()) } else { Err(CertificateError::Other(OtherError(Arc::new(cause()))).into()) }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    let parsed = X509Certificate::from_der(der).ok().filter(|(_, it)| it.extensions_map().is_ok());
    parsed.map(|(_, certificate)| certificate).ok_or(CertificateError::BadEncoding.into())
}

fn extensions<'a>(certificate: &'a X509Certificate<'a>) -> impl Iterator<Item = &'a ParsedExtension<'a>> {
    certificate.extensions().iter().map(|extension| extension.parsed_extension())
}

fn is_own_issuer(certificate: &X509Certificate<'_>) -> bool {
    certificate.subject().as_raw() == certificate.issuer().as_raw()
}

impl Verifier {
    pub fn new(provider: &CryptoProvider, authorities: Option<Authorities>, checks_name: bool) -> Verifier {
        Verifier { algorithms: provider.signature_verification_algorithms, authorities, checks_name }
    }

    fn has_signed(&self, signer: &X509Certificate<'_>, message: &[u8], signature: &[u8]) -> bool {
        let key = &signer.public_key().subject_public_key.data;
        self.algorithms.all.iter().any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
    }

    /// From the server's certificate to a trusted one, each signed by the next.
    fn chain<'a>(
        &self,
        own: &'a X509Certificate<'a>,
        sent: &'a [X509Certificate<'a>],
        trusted: &'a [X509Certificate<'a>],
        needs_root: bool,
        now: ASN1Time,
    ) -> Result<Vec<&'a X509Certificate<'a>>, Error> {
        let (mut chain, mut last) = (vec![own], own);
        while !trusted.iter().any(|it| it.as_raw() == last.as_raw()) || (needs_root && !is_own_issuer(last)) {
            let issuers = trusted.iter().chain(sent).filter(|issuer| {
                issuer.subject().as_raw() == last.issuer().as_raw()
                    && chain.iter().all(|earlier| earlier.as_raw() != issuer.as_raw())
                    && self.has_signed(issuer, last.tbs_certificate.as_ref(), &last.signature_value.data)
            });
            // A file may hold an authority's expired certificate beside its renewed one.
            let issuer = issuers.min_by_key(|issuer| !issuer.validity().is_valid_at(now));
            last = issuer.filter(|_| chain.len() < LONGEST_CHAIN).ok_or(CertificateError::UnknownIssuer)?;
            chain.push(last);
        }
        Ok(chain)
    }

    fn check_not_revoked(
        &self,
        certificate: &X509Certificate<'_>,
        issuer: &X509Certificate<'_>,
        lists: &[CertificateRevocationListDer<'_>],
        now: ASN1Time,
    ) -> Result<(), Error> {
        let lists = lists.iter().filter_map(|der| CertificateRevocationList::from_der(der).ok()).map(|(_, list)| list);
        let is_current = |list: &CertificateRevocationList<'_>| {
            list.issuer().as_raw() == issuer.subject().as_raw()
                // Such an extension makes it a delta, or limits it to some of the certificates.
                && list.extensions().iter().all(|extension| !extension.critical)
                && list.last_update() <= now
                && list.next_update().is_none_or(|next| now <= next)
                && self.has_signed(issuer, list.tbs_cert_list.as_ref(), &list.signature_value.data)
        };
        let lists: Vec<_> = lists.filter(is_current).collect();
        demand(!lists.is_empty(), issuer, "has signed no current revocation list in sslcrl or sslcrldir")?;
        let mut revoked = lists.iter().flat_map(|list| list.iter_revoked_certificates());
        demand(revoked.all(|entry| *entry.serial() != certificate.serial), certificate, "is revoked")
    }
}

/// `depth` is its place in the chain, where the server's own is at 0.
fn check_role(certificate: &X509Certificate<'_>, depth: usize, is_last: bool) -> Result<(), Error> {
    // Version 1 cannot say so, and is an authority only by being trusted.
    let mut is_authority = is_last && certificate.version() == X509Version::V1;
    for extension in certificate.extensions() {
        let allows = match extension.parsed_extension() {
            ParsedExtension::BasicConstraints(constraints) => {
                is_authority = constraints.ca;
                constraints.path_len_constraint.is_none_or(|most| depth.saturating_sub(1) <= most as usize)
            }
            ParsedExtension::KeyUsage(usage) if depth > 0 => usage.key_cert_sign(),
            ParsedExtension::KeyUsage(usage) => {
                usage.digital_signature() || usage.key_encipherment() || usage.key_agreement()
            }
            ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
            ParsedExtension::NSCertType(kind) if depth == 0 => kind.ssl_server(),
            ParsedExtension::SubjectAlternativeName(_)
            | ParsedExtension::NameConstraints(_)
            | ParsedExtension::CertificatePolicies(_) => true,
            ParsedExtension::ParseError { .. } => false,
            _ => !extension.critical,
        };
        demand(allows, certificate, &format!("is not for this use, by its extension {}", extension.oid))?;
    }
    demand(depth == 0 || is_authority, certificate, "is not that of an authority")
}

/// The common name counts only if there is no alternative name of the host's kind.
fn is_for(certificate: &X509Certificate<'_>, host: &str) -> bool {
    let address = host.parse::<IpAddr>().ok();
    let fits = |name: &str| {
        let below = name.strip_prefix("*.").zip(host.split_once('.').filter(|_| address.is_none()));
        name.eq_ignore_ascii_case(host) || below.is_some_and(|(domain, (_, rest))| domain.eq_ignore_ascii_case(rest))
    };
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let mut has_kind = false;
    for name in alternatives.iter().flat_map(|names| &names.value.general_names) {
        let (matches, is_of_kind) = match (name, address) {
            (GeneralName::DNSName(name), _) => (fits(name), address.is_none()),
            (GeneralName::IPAddress(bytes), Some(IpAddr::V4(address))) => (**bytes == address.octets(), true),
            (GeneralName::IPAddress(bytes), Some(IpAddr::V6(address))) => (**bytes == address.octets(), true),
            _ => (false, false),
        };
        if matches {
            return true;
        }
        has_kind |= is_of_kind;
    }
    !has_kind && certificate.subject().iter_common_name().next().and_then(|name| name.as_str().ok()).is_some_and(fits)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own_der: &CertificateDer<'_>,
        sent_der: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _: &[u8],
        time: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(authorities) = &self.authorities else { return Ok(ServerCertVerified::assertion()) };
        let now = ASN1Time::from_timestamp(time.as_secs().cast_signed()).map_err(|_| Error::FailedToGetCurrentTime)?;
        let own = parse(own_der)?;
        let sent: Vec<_> = sent_der.iter().take(LONGEST_CHAIN).filter_map(|der| parse(der).ok()).collect();
        let trusted: Vec<_> = authorities.certificates.iter().filter_map(|der| parse(der).ok()).collect();
        let chain = self.chain(&own, &sent, &trusted, authorities.needs_root, now)?;
        for (depth, certificate) in chain.iter().enumerate() {
            demand(certificate.validity().is_valid_at(now), certificate, "has expired, or is not yet valid")?;
            check_role(certificate, depth, depth + 1 == chain.len())?;
            let issuer = chain.get(depth + 1).or(Some(certificate).filter(|it| is_own_issuer(it)));
            if let (Some(lists), Some(issuer)) = (&authorities.revocations, issuer) {
                self.check_not_revoked(certificate, issuer, lists, now)?;
            }
        }
        let is_constraint = |extension: &ParsedExtension<'_>| matches!(extension, ParsedExtension::NameConstraints(_));
        if chain[1..].iter().any(|issuer| extensions(issuer).any(is_constraint)) {
            let links: Vec<_> = chain[1..].iter().map(|link| CertificateDer::from(link.as_raw())).collect();
            let (own, mut root) = (ParsedCertificate::try_from(own_der)?, RootCertStore::empty());
            root.add_parsable_certificates(links.last().cloned());
            verify_server_cert_signed_by_trust_anchor(&own, &root, &links, time, self.algorithms.all)?;
            if self.checks_name {
                verify_server_name(&own, host)?;
            }
        }
        let host = host.to_str();
        demand(!self.checks_name || is_for(&own, &host), &own, &format!("is not for the host {host:?}"))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.has_signed(&parse(certificate)?, message, signed.signature()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let certificate = parse(certificate)?;
        verify_tls13_signature_with_raw_key(message, &certificate.public_key().raw.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
