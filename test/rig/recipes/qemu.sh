# Unpacks a QEMU that has the vfio-user-pci device, with its own C library, into the
# current folder. Debian has one from trixie-backports on. An apt with private
# state fetches it from the mirror that the system uses, or from RIG_MIRROR.
mirror=${RIG_MIRROR:-$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
	awk '$1 ~ /^(bookworm|trixie|stable|oldstable)$/ && !found++ {print $2}')}
mkdir -p apt/lists/partial apt/cache/archives/partial apt/none
: >apt/status
for suite in trixie trixie-backports; do
	echo "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?set RIG_MIRROR to a Debian mirror} $suite main"
done >apt/sources.list
private_apt() {
	apt-get -qqy -o Acquire::Retries=3 -o "APT::Sandbox::User=$(id -un)" -o "Dir::Cache=$PWD/apt/cache" \
		-o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o "Dir::Etc::SourceParts=$PWD/apt/none" \
		-o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::State::status=$PWD/apt/status" "$@"
}
private_apt update
private_apt --download-only --no-install-recommends -t trixie-backports install qemu-system-x86
for deb in apt/cache/archives/*.deb; do dpkg -x "$deb" .; done
dpkg-deb -f apt/cache/archives/qemu-system-x86_*.deb Version >version
rm -r apt
