// A browser keeps a login that has worked for a request, as if it had been typed. It sends that only to
// this port, whereas it would send a cookie to every server of this machine.
"use strict";

const {user, password, try: address} = document.body.dataset;
const request = new XMLHttpRequest();
request.open("GET", address, true, encodeURIComponent(user), encodeURIComponent(password));
request.onloadend = () => location.replace(document.links[0].href);
request.send();
