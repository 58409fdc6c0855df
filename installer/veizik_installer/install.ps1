# Installs a signed veizik client, which brings its own Python. It needs no administrator.
#
#   powershell -ExecutionPolicy Bypass -File install.ps1 [-Prefix DIR] [-Source ADDRESS]
#
# It fetches one archive, compares it with the digest below, unpacks it in a temporary folder, and
# hands over to the client, which checks the archive against the publisher's signed index.

# The block keeps its settings out of a terminal that runs it with `iex`, and a cut copy does nothing.
& {
[CmdletBinding()]
param([string]$Prefix, [string]$Source)
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue' # Drawing it slows a download tenfold.

$pinned = ConvertFrom-Json '@pinned@'

function Fail([int]$Code, [string]$Message, [string]$Hint) {
    [Console]::Error.WriteLine("error: $Message`n$Hint")
    $Code
}

function Install([string]$Work) {
    $archive = Join-Path $Work $pinned.file
    [Console]::Error.WriteLine("Fetching $($pinned.product) from $Source")
    try {
        if ($Source -match '^github:(.*)') {
            $site = if ($env:VEIZIK_GITHUB_URL) { $env:VEIZIK_GITHUB_URL } else { 'https://github.com' }
            $address = "$site/$($Matches[1])/releases/download/$($pinned.tag)"
        } else {
            $address = $Source.TrimEnd('/')
        }
        if ($address -match '^https?://') {
            $reply = Invoke-WebRequest -UseBasicParsing -Uri "$address/$($pinned.file)"
            [IO.File]::WriteAllBytes($archive, $reply.RawContentStream.ToArray())
        } else {
            [IO.File]::Copy((Join-Path $Source $pinned.file), $archive)
        }
    } catch {
        return Fail 6 "$($pinned.file) could not be fetched from ${Source}: $($_.Exception.Message)" `
            'Check the source. For a private GitHub repository, ask the publisher for a mirror.'
    }
    $digest = [Security.Cryptography.SHA256]::Create().ComputeHash([IO.File]::ReadAllBytes($archive))
    if ([BitConverter]::ToString($digest).Replace('-', '') -ne $pinned.sha256) {
        return Fail 4 "$($pinned.file) does not have the digest that this script names." `
            'Nothing was installed. Download the script again, and if that fails too, tell the publisher.'
    }
    $client = Join-Path $Work 'client'
    try {
        Add-Type -AssemblyName System.IO.Compression.FileSystem
        [IO.Compression.ZipFile]::ExtractToDirectory($archive, $client)
    } catch {
        return Fail 1 "$($pinned.file) could not be unpacked in ${Work}: $($_.Exception.Message)" `
            'Free some space there, or set TMP to another folder.'
    }
    if (-not [IO.File]::ReadAllText((Join-Path $client 'client.json')).Contains($pinned.root_sha256)) {
        return Fail 4 "$($pinned.file) trusts another publisher's root." 'Nothing was installed. Tell the publisher.'
    }
    $arguments = @('install-client', '--archive', $archive, '--source', $Source)
    if ($Prefix) { $arguments += '--prefix', (Resolve $Prefix) }
    $ErrorActionPreference = 'Continue' # Windows PowerShell can take a note on stderr for an error.
    $global:LASTEXITCODE = 1
    & (Join-Path $client 'bin/veizik.exe') @arguments | Out-Host
    $global:LASTEXITCODE
}

# A last backslash would escape the quote that Windows PowerShell puts round an argument.
function Resolve([string]$Folder) {
    Join-Path $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($Folder) '.'
}

if (-not $Source) {
    $inRelease = $PSScriptRoot -and (Test-Path -LiteralPath (Join-Path $PSScriptRoot '1.root.json'))
    $Source = if ($inRelease) { $PSScriptRoot } else { $pinned.source }
}
$remote = $Source -match '^(github:|https?://)'
if (-not $Source) {
    $status = Fail 2 'This script does not know where it was downloaded from.' `
        'Save it, and give the address: .\install.ps1 -Source ADDRESS'
} elseif ($Source -match '^https?://[^/]*@') {
    $status = Fail 2 "The source's address holds a user name or password." 'Ask the publisher for a mirror.'
} elseif (-not ($remote -or (Test-Path -LiteralPath $Source -PathType Container))) {
    $status = Fail 2 "There is no folder $Source." 'Give a folder or an https:// address.'
} else {
    if (-not $remote) { $Source = Resolve $Source }
    $work = Join-Path ([IO.Path]::GetTempPath()) "veizik-$([IO.Path]::GetRandomFileName())"
    $null = [IO.Directory]::CreateDirectory($work)
    try { $status = Install $work }
    finally { Remove-Item -LiteralPath $work -Recurse -Force -ErrorAction SilentlyContinue }
}
$global:LASTEXITCODE = $status
if ($PSCommandPath) { exit $status } # Under `iex`, that would close the terminal.
} @args
