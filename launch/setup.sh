# Sourced by run.sh and test.sh: creates .venv, installs the tested versions into it and activates it.
# $1 is the pip extras, such as "[test]". Nothing is installed again until the requirements change.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
[ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
source "$root/.venv/bin/activate"

stamp="$root/.venv/installed$1"
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $root/.venv; the first time takes a few minutes." >&2
    # torch goes first, because DeepSpeed's build looks for it.
    pip install -qq -c "$root/constraints.txt" torch || return
    pip install -qq -c "$root/constraints.txt" -e "$root$1" || return
    echo "$wanted" > "$stamp"
fi
