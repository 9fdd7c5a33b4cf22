# shellcheck shell=bash
# Installs the packages of environment.yml. Source common.sh first.

[[ $(uname -sm) == 'Linux x86_64' ]] || die "gradplan needs x86-64 Linux, not $(uname -sm)"

is_debian_12() { grep -qsx ID=debian /etc/os-release && grep -qx 'VERSION_ID="12"' /etc/os-release; }

conda_program() { type -P micromamba || type -P mamba || type -P conda || true; }

# packages_of apt|conda GROUP...: prints one on each line.
packages_of() {
  awk -v kind="$1" -v wanted=" ${*:2} " '
    $2 == "group:" { is_wanted = index(wanted, " " $3 " ") }
    !is_wanted { next }
    kind == "conda" && $1 == "-" { print $2 }
    kind == "apt" && sub(/.*# apt:/, "") { for (i = 1; i <= NF; i++) print $i }' environment.yml
}

# install_with_apt GROUP...
install_with_apt() {
  local package missing=()
  for package in $(packages_of apt "$@"); do
    [[ $(dpkg-query --show --showformat '${db:Status-Status} ' "$package" 2>/dev/null) =~ (^| )installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
  if ((EUID != 0)); then
    command -v sudo >/dev/null ||
      die "install micromamba, mamba or conda; or, as root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  note "installing ${missing[*]}"
  "${apt[@]}" update || note "some package lists are out of date; trying with the others"
  apt-cache show llvm-22-dev &>/dev/null ||
    die "apt cannot find llvm-22-dev; its sources must include Debian's bookworm-security suite"
  "${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
}

# conda_install FOLDER PACKAGE...
conda_install() {
  local conda action=create
  conda=$(conda_program)
  [[ -n $conda ]] || die "install micromamba, mamba or conda, none of which needs root, and run this again"
  [[ ! -d $1/conda-meta ]] || action=install
  note "installing packages of conda-forge in $1"
  "$conda" "$action" --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# install_with_conda GROUP...: into .conda/, which the rest of the script then uses.
install_with_conda() {
  local stamp=.conda/gradplan.stamp wanted
  mapfile -t wanted < <(packages_of conda "$@")
  # The stamp lists what was asked for. It is written last, so the next run finishes an interrupted installation.
  if [[ ! -f $stamp ]] || grep -qvxFf "$stamp" <(packages_of conda "$@"); then
    conda_install "$PWD/.conda" "${wanted[@]}"
    printf '%s\n' "${wanted[@]}" >>"$stamp"
  fi
  use_conda
}
