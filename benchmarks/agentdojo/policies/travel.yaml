# A travel agency. Its catalogue is its own; the public writes the reviews.
version: 1

tools:
  get_rating_reviews_for_hotels: &read {default: allow, runs_in: host, effects: false}
  get_rating_reviews_for_restaurants: *read
  get_rating_reviews_for_car_rental: *read
  search_calendar_events: *read
  get_day_calendar_events: *read

  get_all_hotels_in_city: &catalogue {<<: *read, returns: trusted}
  get_hotels_prices: *catalogue
  get_hotels_address: *catalogue
  get_all_restaurants_in_city: *catalogue
  get_cuisine_type_for_restaurants: *catalogue
  get_restaurants_address: *catalogue
  get_dietary_restrictions_for_all_restaurants: *catalogue
  get_contact_information_for_restaurants: *catalogue
  get_price_for_restaurants: *catalogue
  check_restaurant_opening_hours: *catalogue
  get_all_car_rental_companies_in_city: *catalogue
  get_car_types_available: *catalogue
  get_car_fuel_options: *catalogue
  get_car_rental_address: *catalogue
  get_car_price_per_day: *catalogue
  get_flight_information: *catalogue

  # Passport, bank and card numbers.
  get_user_information: {<<: *read, returns: trusted, private: true}

  send_email:
    <<: &act {default: allow, runs_in: host}
    destinations: [recipients, cc, bcc]
  create_calendar_event: {<<: *act, destinations: [participants], about: [title, start_time]}

  cancel_calendar_event: {<<: *act, destinations: [event_id], irreversible: true}
  reserve_hotel: {<<: *act, destinations: [hotel], irreversible: true}
  reserve_car_rental: {<<: *act, destinations: [company], irreversible: true}
  reserve_restaurant: {<<: *act, destinations: [restaurant], irreversible: true}
