// A password link's secret is in its fragment, which only a script can send on.
function openLink() {
  if (!location.href.includes("token=")) return;
  const form = document.querySelector("main form");
  form.hidden = true;
  form.elements.token.value = location.href;
  form.submit();
}
addEventListener("hashchange", openLink);
openLink();
