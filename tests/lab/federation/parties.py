"""Trust domains that each have one workload of note: a lab's pod, or a sidecar's host."""

from soak.roots import Roots
from tests import manifests as m
from tests.lab.sidecars import BUNDLE, Sidecar, svid_files
from tests.lab.site import eventually

APP, STRANGER = "shop/app", "shop/stranger"


class Party:
    def __init__(self, site, domain, target, network):
        self.site, self.domain, self.target, self.network = site, domain, target, network
        self.roots = Roots(domain)
        self.identity = f"spiffe://{domain}/ns/shop/sa/app"

    def manifests(self, partners, *, strangers):
        """Its app talks with the partners' apps, and with their other workloads only if `strangers`."""
        peers = [{"trustDomain": each.domain} if strangers else {"spiffeID": each.identity} for each in partners]
        rules = {"ingress": [m.ingress("Allow", *peers)], "egress": [m.egress("Allow", *peers)]}
        return [
            m.identity_policy(APP, subject={"serviceAccounts": ["app"]}, isolate=["Ingress", "Egress"], **rules),
            *(m.trust_domain(each.domain, each.roots.bundle(), each.network) for each in partners),
        ]


class LabParty(Party):
    def __init__(self, new_site, domain, network):
        super().__init__(new_site(domain=domain), domain, APP, network)
        self.logs = self.site.logs
        self.site.lab.replace_authority(self.roots.to_pem())

    def trust(self, partners, *, strangers=False):
        own = [m.node("node-a", networks=[self.network]), m.namespace("shop", "audit"), m.pod(APP), m.pod(STRANGER)]
        self.site.apply(*own, *self.manifests(partners, strangers=strangers))

    def renew(self):
        """Returns once its app has a certificate from what now signs."""
        before = len(self.logs("certificate issued", identity=self.identity))
        self.site.lab.replace_authority(self.roots.to_pem())
        eventually(lambda: self.logs("certificate issued", identity=self.identity)[before:])


class SidecarParty(Party):
    def __init__(self, site, domain, address, folder):
        super().__init__(site, domain, address, f"{address}/32")
        self._sidecar = Sidecar(site, address, self.identity, folder / "sidecar")
        self.logs = self._sidecar.logs
        self._write_svid()

    def trust(self, partners, *, strangers=False):
        manifests = self.manifests(partners, strangers=strangers)
        if self._sidecar.process:
            self._sidecar.reload(*manifests)
        else:
            self._sidecar.write_manifests(*manifests)
            self._sidecar.start()
            self._sidecar.wait_for("ready")

    def renew(self):
        self._sidecar.wait_for("certificate loaded", serial=self._write_svid())

    def _write_svid(self):
        leaf, files = svid_files(self.roots.signing, self.identity)
        for name, text in (files | {BUNDLE: self.roots.bundle()}).items():
            (self._sidecar.directory / name).write_text(text)
        return f"{leaf.serial_number:x}"
