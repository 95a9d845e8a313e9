//! The cryptography that both ends use: aws-lc-rs, except where `ring` seals QUIC packets and TLS records faster.
//!
//! aws-lc uses the vector AES instructions only beside AVX-512. `ring` uses them with AVX2, which is all that Zen 3 and
//! Intel's hybrid cores have. It is plugged in here, and not through rustls's own feature, because with two built-in
//! providers rustls has no default, and a program that links the SDK and relies on one would panic.

use std::sync::{Arc, LazyLock};

use ring::aead::{self, Aad, LessSafeKey, UnboundKey};
use rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter, Nonce,
    OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm, UnsupportedOperationError,
    make_tls13_aad,
};
use rustls::crypto::{CipherSuiteCommon, CryptoProvider};
use rustls::quic::{Algorithm, HeaderProtectionKey, PacketKey, Tag};
use rustls::{ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion, SupportedCipherSuite, Tls13CipherSuite};

/// How many packets one AES-GCM key may seal, and how many forged ones it may see: RFC 9001, section 6.6.
const SEALED_PACKETS: u64 = 1 << 23;
const FORGED_PACKETS: u64 = 1 << 52;

static WITH_RING: LazyLock<Tls13CipherSuite> = LazyLock::new(|| {
    let &Tls13CipherSuite { ref common, hkdf_provider, .. } = built_in();
    Tls13CipherSuite { common: CipherSuiteCommon { ..*common }, hkdf_provider, aead_alg: &Ring, quic: Some(&Ring) }
});

/// The provider for every TLS and QUIC configuration on the data path.
pub fn crypto_provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // AES-128 comes first: every TLS 1.3 end has it, and it takes fewer rounds for each byte.
    let first = SupportedCipherSuite::Tls13(if is_ring_faster() { &WITH_RING } else { built_in() });
    provider.cipher_suites.retain(|suite| suite.suite() != first.suite());
    provider.cipher_suites.insert(0, first);
    Arc::new(provider)
}

#[cfg(target_arch = "x86_64")]
fn is_ring_faster() -> bool {
    is_x86_feature_detected!("vaes") && is_x86_feature_detected!("vpclmulqdq") && !is_x86_feature_detected!("avx512f")
}

#[cfg(not(target_arch = "x86_64"))]
fn is_ring_faster() -> bool {
    false
}

fn built_in() -> &'static Tls13CipherSuite {
    TLS13_AES_128_GCM_SHA256.tls13().expect("it is a suite of TLS 1.3")
}

struct Ring;

impl Algorithm for Ring {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        RingKey::new(key, iv)
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        built_in().quic.expect("QUIC starts with this suite").header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        aead::AES_128_GCM.key_len()
    }
}

impl Tls13AeadAlgorithm for Ring {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        RingKey::new(key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        RingKey::new(key, iv)
    }

    fn key_len(&self) -> usize {
        self.aead_key_len()
    }

    fn extract_keys(&self, key: AeadKey, iv: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        built_in().aead_alg.extract_keys(key, iv)
    }
}

struct RingKey {
    key: LessSafeKey,
    iv: Iv,
}

impl RingKey {
    fn new(key: AeadKey, iv: Iv) -> Box<RingKey> {
        let key = UnboundKey::new(&aead::AES_128_GCM, key.as_ref())
            .expect("rustls derives a key of the length that it is told");
        Box::new(RingKey { key: LessSafeKey::new(key), iv })
    }

    /// Unique, because no two packets or records of one key have the same number.
    fn nonce(&self, packet: u64) -> aead::Nonce {
        aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, packet).0)
    }
}

impl PacketKey for RingKey {
    fn encrypt_in_place(&self, packet: u64, header: &[u8], payload: &mut [u8]) -> Result<Tag, Error> {
        let sealed = self.key.seal_in_place_separate_tag(self.nonce(packet), Aad::from(header), payload);
        sealed.map(|tag| Tag::from(tag.as_ref())).or(Err(Error::EncryptError))
    }

    fn decrypt_in_place<'a>(&self, packet: u64, header: &[u8], payload: &'a mut [u8]) -> Result<&'a [u8], Error> {
        let opened = self.key.open_in_place(self.nonce(packet), Aad::from(header), payload);
        opened.map(|plain| &*plain).or(Err(Error::DecryptError))
    }

    fn tag_len(&self) -> usize {
        aead::AES_128_GCM.tag_len()
    }

    fn confidentiality_limit(&self) -> u64 {
        SEALED_PACKETS
    }

    fn integrity_limit(&self) -> u64 {
        FORGED_PACKETS
    }
}

/// A record is its content, its true type and a tag, under a header that says "data": RFC 8446, section 5.2.
impl MessageEncrypter for RingKey {
    fn encrypt(&mut self, plain: OutboundPlainMessage<'_>, number: u64) -> Result<OutboundOpaqueMessage, Error> {
        let sealed_bytes = self.encrypted_payload_len(plain.payload.len());
        let mut body = PrefixedPayload::with_capacity(sealed_bytes);
        body.extend_from_chunks(&plain.payload);
        body.extend_from_slice(&[plain.typ.into()]);
        let tag = self.encrypt_in_place(number, &make_tls13_aad(sealed_bytes), body.as_mut())?;
        body.extend_from_slice(tag.as_ref());
        Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, body))
    }

    fn encrypted_payload_len(&self, content_bytes: usize) -> usize {
        content_bytes + 1 + self.tag_len()
    }
}

impl MessageDecrypter for RingKey {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        number: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let header = make_tls13_aad(record.payload.len());
        let opened_bytes = self.decrypt_in_place(number, &header, &mut record.payload)?.len();
        record.payload.truncate(opened_bytes);
        record.into_tls13_unpadded_message()
    }
}

#[cfg(test)]
mod tests {
    use rustls::Side;
    use rustls::quic::{Keys, Version};

    use super::*;

    fn keys(suite: &'static Tls13CipherSuite, side: Side) -> Keys {
        suite.quic_suite().unwrap().keys(b"connection", side, Version::V1)
    }

    #[test]
    fn each_library_opens_what_the_other_seals_and_refuses_any_change() {
        for (sender, receiver) in [(&*WITH_RING, built_in()), (built_in(), &*WITH_RING)] {
            let (seal, open) = (keys(sender, Side::Client).local.packet, keys(receiver, Side::Server).remote.packet);
            let limits = |key: &dyn PacketKey| (key.tag_len(), key.confidentiality_limit(), key.integrity_limit());
            assert_eq!(limits(&*seal), limits(&*open));
            for (number, length) in [(0, 0), (1, 17), (1 << 40, 1423)] {
                let plain: Vec<u8> = (0..length).map(|at| at as u8).collect();
                let mut packet = plain.clone();
                let tag = seal.encrypt_in_place(number, b"header", &mut packet).unwrap();
                packet.extend(tag.as_ref());
                assert_eq!(open.decrypt_in_place(number, b"header", &mut packet.clone()), Ok(&plain[..]));
                assert!(open.decrypt_in_place(number + 1, b"header", &mut packet.clone()).is_err());
                assert!(open.decrypt_in_place(number, b"Header", &mut packet.clone()).is_err());
                packet[0] ^= 1;
                assert!(open.decrypt_in_place(number, b"header", &mut packet).is_err());
            }
        }
    }
}
